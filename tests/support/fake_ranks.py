"""One rank of eight, in torch's fake process group, whose collectives go nowhere.

Run as a program with a config and a JSON list of changes to it, it prints for each what one
training step does and how much memory the rank holds.
"""

import json
import re
import sys
from collections import Counter
from contextlib import closing
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from clickrank.pipeline.config import load_config
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.job import for_training
from clickrank.pipeline.training.builder import build_layout
from clickrank.pipeline.training.dataloader import DataLoader
from clickrank.pipeline.training.model import ShardedModel
from clickrank.pipeline.training.planning import forecast
from clickrank.pipeline.training.ranks import Ranks
from clickrank.pipeline.training.torchrec_internals import fbgemm_modules

RANKS = 8


class Counting(TorchDispatchMode):
    """Counts operations that would launch a kernel: not views, allocations or profiler marks."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or re.search("profiler|empty|_unsafe_view", str(func))):
            self.seen[str(func)] += 1
        return func(*args, **(kwargs or {}))


class Exchanges(list):
    """Stands in for the collectives whose results TorchRec reads, and notes the tables' bytes."""

    def all_to_all(self, output, input, output_split_sizes=None, input_split_sizes=None, **_):
        """Every other rank is taken to send what this one sends to itself."""
        self.append(input.nbytes)
        with _disable_current_modes(), torch.no_grad():
            own = input[: input_split_sizes[0] if input_split_sizes else len(input) // RANKS]
            output.copy_(own.repeat(-(-len(output) // len(own)))[: len(output)])
            return dist.barrier(async_op=True)

    def all_reduce(self, _, bucket):
        self.append(0)
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done


def held_bytes(model):
    """All that FBGEMM has allocated, and the network with its gradients and Adam's state."""
    tensors = [t for m in fbgemm_modules(model._tables) for t in (*m.buffers(), *m.parameters())]
    tensors += [t for weight in model.network.parameters() for t in (weight, weight.grad)]
    return sum(tensor.nbytes for tensor in (*tensors, *model.optimizers.adam_state().values()))


def measure(config):
    job, exchanges = for_training(config, restart=True), Exchanges()
    ranks = Ranks(timedelta(seconds=60))
    layout = build_layout(job.config, job.fitted, job.splits.train.impressions)
    model = ShardedModel(job.config, layout, job.splits.train, ranks)
    model.sharded._dmp_wrapped_module.register_comm_hook(
        None, lambda _, bucket: exchanges.all_reduce(_, bucket)
    )
    loader = DataLoader(job, layout, ranks)
    model.initialise()
    model.set_mode(training=True)
    with (
        closing(loader.batches(loader.train)) as batches,
        patch.object(dist, "all_to_all_single", exchanges.all_to_all),
    ):
        for _ in range(4):
            model.step(batches)
        exchanges.clear()
        with Counting() as counting:
            model.step(batches)
    on_gpus = [rank._replace(gpu=n, gpu_bytes=80 << 30) for n, rank in enumerate(ranks.hardware)]
    others = sum(count for name, count in counting.seen.items() if name.startswith("c10d"))
    return {
        "collectives": len(exchanges) + others,
        "operations": counting.seen.total(),
        "bytes": sum(exchanges),
        "held": held_bytes(model),
        "planned": forecast(job.config, layout, ranks.hardware).host_bytes[0],
        "planned_on_gpu": forecast(job.config, layout, on_gpus).device_bytes[0],
    }


def main(path, requests):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    with (
        patch.object(dist, "get_backend", lambda *_: "gloo"),
        patch.object(dist, "new_group"),
        patch("clickrank.pipeline.training.torchrec_internals.average_gradients_in_bf16"),
        patch.object(Ranks, "gather", lambda _, value: [value] * RANKS),
        patch.object(Ranks, "from_first", lambda _, compute: compute()),
        patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),
    ):
        print(json.dumps([measure(changed(load_config(path), r)) for r in json.loads(requests)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
