"""What each rank runs on, and how many ranks a job is worth. It needs no TorchRec."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from clickrank.models.layout import Layout
from clickrank.pipeline import progress
from clickrank.pipeline.config import Config
from clickrank.pipeline.job import Job
from clickrank.pipeline.training.builder import build_layout, build_network

FEWEST_ROWS_A_GPU = 4096
"""A step costs the host some milliseconds however few rows it has. With fewer than this, a GPU
would mostly wait for it, and a further rank would add only traffic."""
RESERVED_SHARE = 0.15
"""The share of a GPU's memory that is kept free for activations and NCCL."""
PACKED_SHARE = 0.85
"""The share of the rest that tables are expected to fill, since shards never pack perfectly."""
NETWORK_COPIES = 5
"""A weight of the network, its gradient, DDP's bucket, and Adam's two averages."""


class RankHardware(NamedTuple):
    """One rank's machine and device."""

    host: str
    host_bytes: int
    """The memory of its machine or container, which it shares with the other ranks there."""
    gpu: int | None = None
    """The index that its process knows its GPU by."""
    gpu_bytes: int = 0


def node_size(ranks: Sequence[RankHardware]) -> int:
    """The largest n for which each n ranks in a row share a machine. For 4 and 8 it is 4."""
    return math.gcd(*(len(list(run)) for _, run in groupby(rank.host for rank in ranks)))


def host_bytes_a_rank(ranks: Sequence[RankHardware]) -> int:
    sharing = Counter(rank.host for rank in ranks)
    return min(rank.host_bytes // sharing[rank.host] for rank in ranks)


def network_values(config: Config, layout: Layout) -> int:
    return sum(p.numel() for p in build_network(config.model, layout).parameters())


def network_bytes(config: Config, layout: Layout) -> int:
    """The memory that the network and its optimizer take on every rank."""
    return NETWORK_COPIES * 4 * network_values(config, layout)


def gpu_bytes_here() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def ranks_and_device(
    job: Job, available: Callable[[int], int], gpu_bytes: Callable[[], int] = gpu_bytes_here
) -> tuple[int, bool]:
    """How many ranks to start, and whether on GPUs. `available` says how many of those there are,
    given how many are wanted.

    The default is as many as the batch can keep busy, or more if the tables need their memory.
    """
    config, batch = job.config, job.config.train.batch_size or 1
    busy = max(batch // FEWEST_ROWS_A_GPU, 1)
    gpus = available(config.train.workers or busy)
    if config.train.workers or not gpus:
        return config.train.workers or 1, gpus > 0
    # Batch norm needs no collective if the ranks divide its slices.
    counts = range(1, min(busy, gpus) + 1)
    count = max(n for n in counts if (config.model.norm_slices or n) % n == 0)
    layout = build_layout(config, job.fitted, job.splits.train.impressions)
    needed = sum(config.table_bytes(table) for table in layout.tables)
    room = (gpu_bytes() - network_bytes(config, layout)) * (1 - RESERVED_SHARE) * PACKED_SHARE
    if needed > count * room > 0:
        count = 2 ** math.ceil(math.log2(needed / room))
        count = min(count, gpus := available(count))
    if count < gpus:
        progress.say(
            f"Using {count} of {gpus} GPUs: a batch of {batch:,} rows cannot keep more busy. "
            "Raise train.batch_size, or set train.workers."
        )
    return count, True
