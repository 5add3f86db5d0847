"""The sharded model with its optimizers."""

import os
from collections.abc import Iterator
from functools import cached_property

import torch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from clickrank.models.layout import WIDEST, Layout
from clickrank.models.norms import RankShare
from clickrank.models.tables import build_tables, strips_of
from clickrank.pipeline.checkpoints.shards import (
    LocalShards,
    State,
    adagrad_key,
    shards_of,
    weight_key,
)
from clickrank.pipeline.config import Config
from clickrank.pipeline.preprocessing.outcomes import base_logits
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training import hardware, sharding, torchrec_internals
from clickrank.pipeline.training.averaging import WeightAverage
from clickrank.pipeline.training.batch import Batch
from clickrank.pipeline.training.builder import build_network
from clickrank.pipeline.training.initialization import initialise_shard
from clickrank.pipeline.training.kernels import choose_kernels, fuse
from clickrank.pipeline.training.objective import Objective, Ranker, StepOutput
from clickrank.pipeline.training.optimizers import Optimizers
from clickrank.pipeline.training.ranks import Ranks, sum_over_ranks


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN also claims bf16 where it only emulates it, and can be held below what the CPU has.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()  # noqa: SLF001
    return native and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001


def is_pipelined(ranks: Ranks) -> bool:
    """One CPU rank has no copy or exchange to overlap with its step."""
    return ranks.device.type == "cuda" or ranks.count > 1


class ShardedModel:
    """This rank's part of a model: its shards of the tables, the network, and the optimizers.

    It puts TorchRec together, which is to say the plan, `DistributedModelParallel` and the
    training pipeline, so that the loop need only call `step`, and a checkpoint only `state`.
    """

    def __init__(self, config: Config, layout: Layout, train: Split, ranks: Ranks) -> None:
        self.config, self.layout, self.ranks = config, layout, ranks
        settings, device = config.train, ranks.device
        torchrec_internals.check_device(device)
        base = base_logits(layout.links, train, config.data.keep_negatives)
        self.network = build_network(config.model, layout, settings.seed, base).to(device)
        total = sum_over_ranks if ranks.count > 1 else None
        share = RankShare(settings.batch_size or 1, ranks.rank, ranks.count, total)
        self.objective = Objective(self.network, layout, config, train, share)
        if settings.compile:
            torch.compiler.reset()  # torch would stop compiling after a few models in one process
            self.objective.compile_loss(cuda_graphs=device.type == "cuda")
        self.kernels = choose_kernels(config, layout, train.rows, device.type)
        self.bf16 = uses_bf16(settings.precision, device)

        # The planner's estimates stay on the first rank, since they refer to its modules.
        plan = ranks.from_first(lambda: sharding.make_plan(config, layout, ranks.hardware).sharding)
        self.placements = sharding.placements(plan, layout)
        half = config.sharding.table_precision == "fp16"
        ranker = Ranker(build_tables(layout, ranks.count, half), self.objective)
        # TorchRec reads the size of a node from here, and would otherwise guess it.
        node = {"LOCAL_WORLD_SIZE": str(hardware.node_size(ranks.hardware))}
        os.environ.update(node if device.type == "cuda" else {})
        self.sharded = DistributedModelParallel(
            ranker,
            device=device,
            plan=plan,
            sharders=[sharding.Sharder(config)],
            init_data_parallel=False,
            init_parameters=False,
            # The last batch takes another path through batch norm, and a user's head may branch.
            data_parallel_wrapper=DefaultDataParallelWrapper(static_graph=False),
        )
        self._tables = ranker.tables
        ranker.replicas.extend(replicas := torchrec_internals.take_replicas(self._tables))
        if ranks.count > 1:
            self.sharded.init_data_parallel()
        if config.sharding.exchange_precision == "bf16" and ranks.count > 1:
            torchrec_internals.average_gradients_in_bf16(self.sharded)
        if self.kernels == "fused":
            fuse(self.network, self._tables, layout, config)
        self._replicated = {
            name
            for name, placed in plan.plan["tables"].items()
            if placed.sharding_type == sharding.REPLICATED
        }
        self.optimizers = Optimizers(
            self.network,
            self._tables.fused_optimizer,
            replicas,
            self.objective.loss.statistics,
            settings,
        )
        self._pipeline = None
        if is_pipelined(ranks):
            self._pipeline = TrainPipelineSparseDist(self.sharded, self.optimizers, device)

    def initialise(self) -> None:
        """Gives the tables their initial values. A resumed run loads them instead."""
        state, settings = self.state(), self.config.train
        for table in self.layout.tables:
            for shard in state[weight_key(table.name)].shards:
                initialise_shard(shard, table, self.config.model.init_std, settings.seed)
            for shard in state[adagrad_key(table.name)].shards:
                shard.values.fill_(self.optimizers.initial_sum)
        self.loaded()

    def set_mode(self, training: bool, exact: bool = False) -> None:
        """Switches between training and scoring. `exact` scores in fp32, as a bundle will."""
        self.sharded.train(training)
        self.objective.loss.bf16 = self.bf16 and not exact
        if self.ranks.device.type == "cuda":
            fast = self.config.train.precision != "fp32" and not exact
            torch.backends.cuda.matmul.fp32_precision = "tf32" if fast else "ieee"

    def step(self, batches: Iterator[Batch]) -> StepOutput:
        """Trains on the next batch or, outside training mode, only scores it.

        The pipeline reads batches ahead, so one iterator must be used up before another is given.
        """
        if self._pipeline is None:
            self.optimizers.zero_grad()
            loss, output = self.sharded(next(batches))
            if self.sharded.training:
                loss.backward()
                self.optimizers.step()
            return output
        output = self._pipeline.progress(batches)
        torchrec_internals.check_pipelined(self._pipeline)
        return output

    def state(self, saving: bool = False) -> State:
        """Views of this rank's live weights and optimizer state, by their names in a checkpoint.

        Take them afresh each time, since that is what flushes FBGEMM's cache. When `saving`, only
        the first rank gives the tensors of which every rank has a copy.
        """
        weights = self._tables.state_dict()
        adagrad = self._tables.fused_optimizer.state_dict()["state"]
        half = self.config.sharding.table_precision == "fp16"
        rowwise = self.config.train.rowwise
        state: State = {}
        for strip in strips_of(self.layout):
            table, name = self.layout.tables[strip.table], f"embedding_bags.{strip.name}.weight"
            if strip.name in self._replicated:
                sums = self.optimizers.replica_sums(weights[name])
            else:
                sums = adagrad.get(name, {}).get(f"{strip.name}.momentum1")
            whole, dtype = (table.width, strip.column), torch.half if half else torch.float
            # Row-wise Adagrad's sums are stored as a table with one column for each strip.
            of_sums = (table.strips, strip.column // WIDEST) if rowwise else whole
            for key, tensor, (width, column), kind in (
                (weight_key(table.name), weights.get(name), whole, dtype),
                (adagrad_key(table.name), sums, of_sums, torch.float),
            ):
                local = state.setdefault(key, LocalShards((table.rows, width), [], kind))
                if tensor is not None:
                    local.shards.extend(
                        shards_of(tensor, table, column, self.ranks.first or not saving)
                    )
        dense = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        for key, tensor in (dense | self.optimizers.adam_state()).items():
            local = LocalShards.whole(tensor)
            state[key] = local if self.ranks.first or not saving else local._replace(shards=[])
        return state

    @cached_property
    def average(self) -> WeightAverage:
        return WeightAverage(self.state())

    def loaded(self) -> None:
        """Call after writing into `state()`: FBGEMM's cache may still hold the old rows."""
        torchrec_internals.purge_caches(self._tables)
