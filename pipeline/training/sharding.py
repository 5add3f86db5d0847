"""Where each table lives: TorchRec's planner, within limits that keep the results the same."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torchrec import DataType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import PipelineType, ShardingPlan

from clickrank.models.layout import Layout
from clickrank.models.tables import Strip, build_tables, strips_of
from clickrank.pipeline.config import Config
from clickrank.pipeline.errors import UserError, suggestion
from clickrank.pipeline.training import hardware, torchrec_internals
from clickrank.pipeline.training.hardware import RankHardware

ADAGRAD_EPS = 1e-10
MOST_REPLICATED_BYTES = 1 << 20
EXCHANGE_MILLISECONDS = 0.8
"""What each kind of placement in a plan adds to a step: four or five collectives of its own, and
the host's time to launch them."""
REPLICATED = "data_parallel"
ON_DEVICE, BEHIND_CACHE = "fused", "fused_uvm_caching"
"""TorchRec's own names. There "fused" means that the optimizer runs inside the backward pass, as it
always does here, and has nothing to do with `train.kernels`."""


class Sharder(EmbeddingBagCollectionSharder):
    """Tells TorchRec how tables may be sharded, and which optimizer to fuse into their backward."""

    def __init__(self, config: Config) -> None:
        kinds = EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
        halved = QCommsConfig(CommType.BF16, CommType.BF16)
        bf16 = config.sharding.exchange_precision == "bf16"
        super().__init__(
            fused_params={
                "optimizer": kinds[config.train.rowwise],
                "learning_rate": config.train.embedding_learning_rate or 0,
                "eps": ADAGRAD_EPS,
                "bounds_check_mode": BoundsCheckMode.FATAL,
            },
            qcomm_codecs_registry=get_qcomm_codecs_registry(halved) if bf16 else None,
        )

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The stock sharder hides row-wise on CPU, though gloo runs it."""
        return list(dict.fromkeys([*super().sharding_types(compute_device_type), "row_wise"]))


class Plan(NamedTuple):
    """Where each table lives."""

    sharding: ShardingPlan
    """For a module that holds the tables in its attribute `tables`."""
    options: list[Any]
    """The planner's choice for each strip, with the bytes of each shard."""

    @property
    def milliseconds(self) -> float:
        """An estimate of what the tables cost the busiest rank in a step."""
        busy: Counter[int] = Counter()
        for shard in (shard for option in self.options for shard in option.shards):
            busy[shard.rank] += shard.perf.total
        exchanges = {option.sharding_type for option in self.options} - {REPLICATED}
        return max(busy.values()) + EXCHANGE_MILLISECONDS * len(exchanges)


def make_plan(config: Config, layout: Layout, ranks: Sequence[RankHardware]) -> Plan:
    torchrec_internals.check_versions()
    names = [table.name for table in layout.tables]
    for name in set(config.sharding.tables) - {*names, "*"}:
        raise UserError(f"sharding.tables: there is no table {name!r}.{suggestion(name, names)}")
    topology = _topology(config, layout, ranks)
    attempt = partial(_plan_within, config, layout, ranks, topology)
    # The planner counts bytes and not latency, so it splits tables for gains of microseconds.
    plan = attempt(split=False, kernels=[ON_DEVICE])
    if plan is None or (len(ranks) > 1 and plan.milliseconds > 2 * EXCHANGE_MILLISECONDS):
        plans = filter(None, [plan, attempt(split=True, kernels=[ON_DEVICE])])
        plan = min(plans, key=lambda found: found.milliseconds, default=None)
    # If it may use host memory, it does so even when all would fit without.
    if plan is None and ranks[0].gpu is not None:
        plan = attempt(split=True, kernels=[ON_DEVICE, BEHIND_CACHE])
    if plan is None:
        raise UserError(_too_large(config, layout, topology))
    return plan


def _plan_within(
    config: Config,
    layout: Layout,
    ranks: Sequence[RankHardware],
    topology: Topology,
    split: bool,
    kernels: list[str],
) -> Plan | None:
    """The planner's best plan, if any fits. Without `split`, unpinned tables stay whole."""
    holder, chosen = nn.Module(), _Chosen()
    holder.tables = build_tables(layout, len(ranks), config.sharding.table_precision == "fp16")
    batch = -(-(config.train.batch_size or 1) // len(ranks))
    limits = {
        s.name: _constraints(s, config, layout, ranks, split, kernels) for s in strips_of(layout)
    }
    estimators = [
        EmbeddingPerfEstimator(topology, limits),
        _StorageEstimator(topology, limits, config.train.rowwise),
    ]
    planner = EmbeddingShardingPlanner(
        topology=topology,
        batch_size=batch,
        enumerator=EmbeddingEnumerator(topology, batch, limits, estimators),
        constraints=limits,
        storage_reservation=FixedPercentageStorageReservation(hardware.RESERVED_SHARE),
        stats=[chosen],
    )
    try:
        return Plan(
            _on_real_devices(planner.plan(holder, [Sharder(config)]), ranks), chosen.options
        )
    except PlannerError:
        return None


def _topology(config: Config, layout: Layout, ranks: Sequence[RankHardware]) -> Topology:
    """TorchRec takes all ranks to be alike, so each counts as the smallest of them."""
    cuda, settings = ranks[0].gpu is not None, config.sharding
    network, gpu_bytes = hardware.network_bytes(config, layout), min(r.gpu_bytes for r in ranks)
    return Topology(
        world_size=len(ranks),
        local_world_size=hardware.node_size(ranks),
        compute_device="cuda" if cuda else "cpu",
        hbm_cap=max(gpu_bytes - network, 0),
        ddr_cap=max(hardware.host_bytes_a_rank(ranks) - (0 if cuda else network), 0),
        intra_host_bw=settings.intra_node_bandwidth * 1e6,  # in bytes a millisecond
        inter_host_bw=settings.inter_node_bandwidth * 1e6,
    )


def _on_real_devices(plan: ShardingPlan, ranks: Sequence[RankHardware]) -> ShardingPlan:
    """TorchRec guesses a rank's GPU from its number, which is wrong on nodes of unequal size."""
    for placed in plan.plan["tables"].values():
        if placed.sharding_spec and ranks[0].gpu is not None:
            placed.sharding_spec.shards = [
                replace(shard, placement=f"rank:{rank}/cuda:{ranks[rank].gpu}")
                for shard, rank in zip(placed.sharding_spec.shards, placed.ranks, strict=True)
            ]
    return plan


class _StorageEstimator(EmbeddingStorageEstimator):
    """Adds Adagrad's sums to TorchRec's count of a shard's weights and buffers.

    TorchRec would size the sums like the weights. FBGEMM keeps them in fp32 whatever the weights
    are, and never caches them.
    """

    def __init__(self, topology: Topology, constraints: Any, rowwise: bool) -> None:
        super().__init__(topology, constraints, PipelineType.TRAIN_SPARSE_DIST, True)
        self._cuda, self._rowwise = topology.compute_device == "cuda", rowwise

    def estimate(self, sharding_options: list[Any], sharder_data_map: Any) -> None:
        super().estimate(sharding_options, sharder_data_map)
        for option in sharding_options:
            on_gpu = self._cuda and (self._rowwise or option.compute_kernel != BEHIND_CACHE)
            copies = 1 + (option.sharding_type == REPLICATED)  # a replica has a gradient too
            for shard in option.shards:
                rows, width = shard.size
                size = 4 * copies * rows * (1 if self._rowwise else width)
                shard.storage.hbm += size * on_gpu
                shard.storage.ddr += size * (not on_gpu)


class _Chosen:
    """Poses as a logger of statistics, since the planner hands its estimates to nothing else."""

    options: list[Any]

    def log(self, **arguments: Any) -> None:
        self.options = arguments["best_plan"]


def _ruled_out(config: Config, ranks: Sequence[RankHardware]) -> dict[str, str]:
    """The placements that cannot be used, each with what it would need."""
    needs = {}
    if set(Counter(rank.host for rank in ranks).values()) != {hardware.node_size(ranks)}:
        needs["table_row_wise"] = "as many ranks on each node"
    if ranks[0].gpu is None:
        needs["table_row_wise"] = "GPUs"
    if config.sharding.table_precision != "fp32":
        needs[REPLICATED] = "fp32 tables"
    if config.train.rowwise:
        # Each column-wise shard would keep sums of its own, and so the plan would change results.
        needs |= dict.fromkeys(["column_wise", REPLICATED], "train.embedding_optimizer=adagrad")
    return needs


def _constraints(
    strip: Strip,
    config: Config,
    layout: Layout,
    ranks: Sequence[RankHardware],
    split: bool,
    kernels: list[str],
) -> ParameterConstraints:
    table, pins = layout.tables[strip.table], config.sharding.tables
    pin, ruled_out = pins.get(table.name, pins.get("*")), _ruled_out(config, ranks)
    if pin:
        types = [REPLICATED if pin == "replicated" else pin]
        if need := ruled_out.get(types[0]):
            raise UserError(f"sharding.tables: {table.name} is {pin}, which needs {need}.")
    elif len(ranks) == 1:
        types = ["table_wise"]
    else:
        small = config.table_bytes(table) <= MOST_REPLICATED_BYTES
        types = ["table_wise", *["row_wise", "column_wise"] * split]
        types += ["table_row_wise"] * (split and len(ranks) > hardware.node_size(ranks))
        types += [REPLICATED] * (small and ranks[0].gpu is not None)
    # The narrowest shards that FBGEMM takes and that leave no more than one a rank.
    widths = (w for w in range(4, strip.width + 1, 4) if strip.width % w == 0)
    narrowest = next(width for width in widths if strip.width // width <= len(ranks))
    return ParameterConstraints(
        sharding_types=[kind for kind in types if kind not in ruled_out],
        compute_kernels=[*kernels, "dense"],
        min_partition=narrowest if pin == "column_wise" else max(narrowest, 128),
        pooling_factors=[max(f.mean_length, 1e-3) for f in layout.fields if f.table == strip.table],
        is_weighted=layout.weighted,
        output_dtype=DataType.FP32,
    )


def _too_large(config: Config, layout: Layout, topology: Topology) -> str:
    needed = sum(config.table_bytes(table) for table in layout.tables)
    device = topology.devices[0].storage
    room = topology.world_size * (device.hbm + device.ddr)
    largest = max(layout.tables, key=lambda table: table.rows * table.width)
    remedies = ["add ranks or memory", "raise features.min_count", "lower features.max_ids"]
    remedies += ["lower model.embedding_dim or train.batch_size"]
    remedies += ["set sharding.table_precision=fp16"] * (config.sharding.table_precision == "fp32")
    remedies += ["set train.embedding_optimizer=rowwise_adagrad"] * (not config.train.rowwise)
    remedies += ["unpin sharding.tables"] * bool(config.sharding.tables)
    return (
        f"The tables do not fit. With Adagrad's state they take {needed / 1e9:,.1f} GB "
        f"({largest.name}: {config.table_bytes(largest) / 1e9:,.1f} GB), and "
        f"{topology.world_size} ranks have {room / 1e9:,.1f} GB before reserves and buffers. "
        f"You can {', '.join(remedies[:-1])}, or {remedies[-1]}."
    )


def placements(plan: ShardingPlan, layout: Layout) -> dict[str, str]:
    """Each table's placement, in words."""
    described: dict[str, str] = {}
    for strip in strips_of(layout):
        placed = plan.plan["tables"][strip.name]
        text = "replicated"
        if placed.sharding_type != REPLICATED:
            ranks = sorted(set(placed.ranks))
            spanned = len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1
            listed = f"{ranks[0]}-{ranks[-1]}" if spanned else ",".join(map(str, ranks))
            text = f"{placed.sharding_type} on {listed}"
            text += ", in host memory" * ("uvm" in placed.compute_kernel)
        name = layout.tables[strip.table].name
        described[name] = f"{described[name]}; {text}" if name in described else text
    return described
