"""Every use of what TorchRec and FBGEMM do not promise: private attributes and raw buffers.

Nothing here is covered by their compatibility rules, so each assumption is checked before it is
relied on. To move to a new version, read this file against its source, then change `VERSION`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import fbgemm_gpu
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torchrec import KeyedJaggedTensor, KeyedTensor

from clickrank.pipeline.errors import UserError

if TYPE_CHECKING:
    from clickrank.models.cpu.tables import HostTables

VERSION = "1.8"
"""The release of both libraries whose internals this file was written against."""


def check_versions() -> None:
    for name, library in (("TorchRec", torchrec), ("FBGEMM", fbgemm_gpu)):
        if not library.__version__.startswith(f"{VERSION}."):
            raise UserError(
                f"{name} is at {library.__version__}, and clickrank works only with {VERSION}. "
                "Install it as the README says, which pins torch, FBGEMM and TorchRec as a set."
            )


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and fbgemm_gpu.__variant__ == "cpu":
        raise UserError(
            "This machine has a GPU, but FBGEMM was installed for CPUs. Install the cuda extra, "
            "or set train.device=cpu."
        )


def take_replicas(sharded: Any) -> list[nn.Parameter]:
    """Gives the flat tensors that hold the replicated tables, whose gradients the caller must now
    average over the ranks.

    TorchRec would do so in a collective of its own, and shows each table as a view of those
    tensors, which torch would update one by one.
    """
    for place, lookup in enumerate(sharded._lookups):
        if isinstance(lookup, nn.parallel.DistributedDataParallel):
            lookup._remove_autograd_hooks()
            sharded._lookups[place] = lookup.module
    kind = DenseTableBatchedEmbeddingBagsCodegen
    return [m.weights for lookup in sharded._lookups for m in lookup.modules() if type(m) is kind]


def average_gradients_in_bf16(model: Any) -> None:
    """TorchRec's own option for this is refused on CPUs by the hook's name, though gloo runs it."""

    def hook(group: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        return bf16_compress_hook(group, bucket)

    model._dmp_wrapped_module.register_comm_hook(None, hook)


def purge_caches(sharded: Any) -> None:
    """Drops the rows that FBGEMM has cached on the GPU, for tables that live in host memory."""
    for lookup in sharded._lookups:
        lookup.purge()


def check_pipelined(pipeline: Any) -> None:
    """TorchRec gives up overlapping the id exchange, in silence, if it cannot trace the model."""
    if not pipeline._pipelined_modules:
        raise RuntimeError("TorchRec did not pipeline the tables")


def fbgemm_modules(sharded: Any) -> list[Any]:
    """The FBGEMM modules that hold this rank's shards. Each serves several tables at once."""
    kind = SplitTableBatchedEmbeddingBagsCodegen
    return [m for lookup in sharded._lookups for m in lookup.modules() if isinstance(m, kind)]


def host_tables(module: Any) -> "HostTables | None":
    """The memory of an FBGEMM module, or None if its tables are not of the kind that is fused.

    The kernels do sum pooling and plain Adagrad, and index this memory without a check. With
    another optimizer they would train wrongly or write past its state, so that raises.
    """
    from clickrank.models.cpu.tables import HostTables  # numba is slow to import

    check_versions()
    options, specs, tables = module.optimizer_args, module.embedding_specs, module.feature_table_map
    assumed = {
        "exact Adagrad": module.optimizer == EmbOptimType.EXACT_ADAGRAD,
        "sum pooling": module.pooling_mode == PoolingMode.SUM,
        "no weight decay": not options.weight_decay,
        "no clipping": not options.gradient_clipping and not options.max_norm,
        "fp32 output": module.output_dtype == SparseType.FP32.as_int(),
    }
    if broken := [name for name, holds in assumed.items() if not holds]:
        raise RuntimeError(f"The fused table kernels assume {' and '.join(broken)}")
    weights, sums, widths = module.weights_host, module.momentum1_host, {spec[1] for spec in specs}
    if len(widths) > 1 or tables != sorted(tables) or weights.dtype != torch.float32:
        return None
    rows, (width,) = [spec[0] for spec in specs], widths
    laid_alike = torch.equal(module.weights_offsets, module.momentum1_offsets)
    if not (laid_alike and len(weights) == len(sums) == sum(rows) * width):
        raise RuntimeError("The fused table kernels assume one sum for each weight, in host memory")
    return HostTables(
        weights=weights.detach().numpy(),
        sums=sums.detach().numpy(),
        width=width,
        feature_tables=tables,
        feature_starts=module.weights_offsets.numpy(),
        table_rows=rows,
        learning_rate=module.get_learning_rate,
        eps=options.eps,
    )


def replace_lookups(sharded: Any, make: Callable[["HostTables"], Callable[..., Any]]) -> None:
    """Gives each FBGEMM module that can take one the `forward` that `make` builds for it."""
    for module in fbgemm_modules(sharded):
        if tables := host_tables(module):
            module.forward = make(tables)


def skip_exchange(sharded: Any) -> None:
    """On one rank, sends ids straight to the tables, without TorchRec's steps to exchange them."""
    modules = fbgemm_modules(sharded)
    if sharded._env.world_size > 1 or len(sharded._lookups) > 1 or len(modules) != 1:
        return
    exchanging, keys = sharded.forward, sharded._embedding_shardings[0].feature_names()

    def forward(ids: KeyedJaggedTensor) -> Any:
        if ids.keys() != keys:
            return exchanging(ids)
        pooled = modules[0].forward(ids.values(), ids.offsets(), ids.weights_or_none())
        return KeyedTensor(keys, sharded._embedding_dims, pooled)

    if keys == sharded._embedding_names and host_tables(modules[0]):
        sharded.forward = forward
