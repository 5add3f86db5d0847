"""The sharding plan for a described cluster, with no such cluster at hand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from clickrank.models.layout import Layout
from clickrank.models.tables import strips_of
from clickrank.pipeline.config import Config
from clickrank.pipeline.training import hardware, sharding
from clickrank.pipeline.training.hardware import RankHardware

ID_BYTES = 4


class TablePlan(NamedTuple):
    name: str
    placement: str
    rows: int
    width: int
    stored: int
    traffic: int
    """Bytes that cross between ranks in one step, over the whole cluster."""


class Forecast(NamedTuple):
    """What `clickrank plan` prints: the planner's estimates by table and by rank, in bytes."""

    tables: list[TablePlan]
    device_bytes: list[int]
    host_bytes: list[int]
    network_traffic: int


def forecast(config: Config, layout: Layout, machines: Sequence[RankHardware]) -> Forecast:
    plan, ranks = sharding.make_plan(config, layout, machines), len(machines)
    placements = sharding.placements(plan.sharding, layout)
    network = hardware.network_bytes(config, layout)
    on_gpus, traffic = machines[0].gpu is not None, [0.0] * len(layout.tables)
    device, host = [network * on_gpus] * ranks, [network * (not on_gpus)] * ranks
    strips = {strip.name: strip for strip in strips_of(layout)}
    for option in plan.options:
        for shard in option.shards:
            device[shard.rank] += shard.storage.hbm
            host[shard.rank] += shard.storage.ddr
        strip = strips[option.name]
        traffic[strip.table] += _traffic(option, strip.table, strip.width, config, layout, ranks)
    tables = [
        TablePlan(t.name, placements[t.name], t.rows, t.width, config.table_bytes(t), int(sent))
        for t, sent in zip(layout.tables, traffic, strict=True)
    ]
    gradients = hardware.network_values(config, layout) * _value_bytes(config)
    return Forecast(tables, device, host, _all_reduce(gradients, ranks))


def _value_bytes(config: Config) -> int:
    return 2 if config.sharding.exchange_precision == "bf16" else 4


def _all_reduce(size: int, ranks: int) -> int:
    return 2 * (ranks - 1) * size


def _traffic(
    option: Any, table: int, width: int, config: Config, layout: Layout, ranks: int
) -> float:
    """The bytes of a step: ids go to the shards, pooled rows come back, and gradients return."""
    if option.sharding_type == sharding.REPLICATED:
        return _all_reduce(layout.tables[table].rows * width * _value_bytes(config), ranks)
    fields, shards = [f for f in layout.fields if f.table == table], len(option.shards)
    by_rows = "row" in option.sharding_type
    ids = sum(field.mean_length for field in fields) * (1 + layout.weighted)
    sent = (ids * (1 if by_rows else shards) + len(fields) * shards) * ID_BYTES
    # Every row-wise shard returns a partial sum for every row of the batch.
    pooled = 2 * len(fields) * width * _value_bytes(config) * (shards if by_rows else 1)
    return (config.train.batch_size or 0) * (sent + pooled) * (ranks - 1) / ranks
