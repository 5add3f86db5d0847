"""The switch between the plain torch path and the fused CPU kernels: `train.kernels`."""

from typing import Any, Literal

from clickrank.models.catalogue import spec_of
from clickrank.models.layout import Layout
from clickrank.models.network import Network
from clickrank.pipeline.config import Config
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.training import torchrec_internals

Kernels = Literal["stock", "fused"]

FUSED_FROM_VALUES = 200_000_000
"""The kernels save some nanoseconds on each table value that training looks up. A run with fewer
would not win back the seconds that numba takes to compile them, the first time on a machine."""
LEAST_VALUES_A_LOOKUP = 16
"""A narrower row, such as LR's, still costs a cache line, and as much work to find its repeats."""
FUSED_FROM_STEPS = 900
"""They also save two milliseconds or so on each step, however small it is."""


def choose_kernels(config: Config, layout: Layout, rows: int, device_type: str) -> Kernels:
    """Settles `auto`, for a run on this many training rows."""
    asked = config.train.kernels
    if asked == "fused" and device_type != "cpu":
        raise UserError("train.kernels is fused, but those kernels are for CPUs. Set it to auto.")
    if asked == "fused" and config.train.compile:
        raise UserError("train.compile cannot trace the fused kernels. Set train.kernels to auto.")
    if asked != "auto" or config.train.compile:
        return "fused" if asked == "fused" else "stock"
    widths = [max(table.width, LEAST_VALUES_A_LOOKUP) for table in layout.tables]
    a_row = sum(field.mean_length * widths[field.table] for field in layout.fields)
    long_enough = a_row * rows * (config.train.epochs or 1) >= FUSED_FROM_VALUES
    steps = -(-rows // (config.train.batch_size or 1)) * (config.train.epochs or 1)
    long_enough |= steps >= FUSED_FROM_STEPS
    return "fused" if device_type == "cpu" and long_enough else "stock"


def fuse(network: Network, sharded_tables: Any, layout: Layout, config: Config) -> None:
    """Swaps each fused kernel in, wherever it applies. No other code puts one to use."""
    # Numba is slow to import, so a run with stock kernels goes without.
    from clickrank.models.cpu import attention, hidden, linear, tables, unpack

    # The table kernels keep Adagrad's sum for each weight, and row-wise Adagrad has one for a row.
    if not config.train.rowwise:
        torchrec_internals.replace_lookups(sharded_tables, tables.FusedTables)
        torchrec_internals.skip_exchange(sharded_tables)
    unpack.fuse_unpack(network, layout, spec_of(config.model.name))
    hidden.fuse_hidden_layers(network)
    attention.fuse_attention(network)
    linear.use_onednn(network)
