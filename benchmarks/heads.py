"""Times a training step of each deep head on one GPU, beside TorchRec's own modules.

    python -m benchmarks.heads [MODEL ...]

It needs torch, pydantic, psutil and TorchRec's Python files, but not FBGEMM. So the tables are left
out: a step takes random pooled rows, and gives back their gradient.
"""

import importlib.util
import statistics
import sys
import time
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace

import torch
from torch import nn

from benchmarks.measure import Table as DocTable
from benchmarks.peers import common as c
from clickrank.models.catalogue import MODELS
from clickrank.models.layout import NUMBERS, Field, Layout, Table
from clickrank.models.network import Network
from clickrank.models.norms import RankShare
from clickrank.models.objective import LossTerms, NetworkLoss, compiled
from clickrank.models.settings import ModelSettings

HEADS = {
    "deepfm": {"name": "deepfm"},
    "dcn": {"name": "dcn"},
    "dcn_v2": {"name": "dcn_v2"},
    "low_rank": {"name": "dcn_v2", "cross_rank": c.RANK},
    "mixture": {"name": "dcn_v2", "cross_rank": c.RANK, "experts": c.EXPERTS},
}
MODES = {
    "eager": lambda loss: loss,
    "compiled": lambda loss: compiled(loss, cuda_graphs=False),
    "CUDA graphs": lambda loss: compiled(loss, cuda_graphs=True),
}
BATCHES = (8192, 65_536)
INPUTS, ROUNDS, STEPS = 4, 7, 20
"""Steps take turns among several inputs, so that none is timed from the GPU's cache."""


def torchrec_head(name):
    """Importing TorchRec's packages loads FBGEMM, which these modules never use."""
    for package in ("torchrec", "torchrec.modules", "torchrec.sparse"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module("benchmarks.peers.torchrec_heads").Head(name)


class TorchRecLoss(nn.Module):
    width = c.DIM * len(c.IDS)

    def __init__(self, name):
        super().__init__()
        self.head = torchrec_head(name)

    def forward(self, pooled, batch):
        with torch.autocast(pooled.device.type, torch.bfloat16):
            logits = self.head(pooled, batch.dense[NUMBERS])
            return (nn.functional.binary_cross_entropy_with_logits(logits, batch.labels["label"]),)


def our_loss(name, size):
    """Unlike TorchRec's, it has a linear weight for each id and number, and the ids' penalty."""
    numbers = list(range(len(c.NUMBERS)))
    layout = Layout(
        tables=[Table(name=n, rows=1, dim=c.DIM, linear=1) for n in c.IDS],
        fields=[Field(name=n, table=i, embedded=True, linear=True) for i, n in enumerate(c.IDS)],
        labels=["label"],
        dense={NUMBERS: len(numbers)},
        linear_numbers=numbers,
        deep_numbers=numbers,
        weighted=False,
    )
    settings = ModelSettings(
        mlp=c.MLP,
        cross_layers=c.CROSS_LAYERS,
        structure="parallel",
        activation="relu",
        **HEADS[name],
    )
    head = resolve_name(MODELS[settings.name].head)(settings, layout.shape)
    terms = LossTerms({"label": 1.0}, 1 / size, vector_penalty=100 / size, linear_penalty=13 / size)
    loss = NetworkLoss(Network(layout, head), terms, RankShare(size))
    loss.bf16, loss.width = True, layout.width
    return loss


def random_input(size, width, device):
    with torch.device(device):
        batch = SimpleNamespace(
            dense={NUMBERS: torch.randn(size, len(c.NUMBERS))},
            sequence_lengths={},
            rarity=torch.rand(len(c.IDS), size).T / 100,
            labels={"label": (torch.rand(size) < 0.25).float()},
            weights={"label": torch.ones(size)},
            positions=torch.zeros(size, dtype=torch.int64),
            real=None,
        )
        return (0.05 * torch.randn(size, width)), batch


def stepper(loss, mode, size, device):
    """Gives a function that takes some steps: forward, backward, and fused Adam."""
    inputs = [random_input(size, loss.width, device) for _ in range(INPUTS)]
    adam = torch.optim.Adam(loss.to(device).parameters(), fused=True)
    forward = MODES[mode](loss)

    def steps(count):
        for step in range(count):
            pooled, batch = inputs[step % INPUTS]
            adam.zero_grad()
            forward(pooled.detach().requires_grad_(), batch)[0].backward()
            adam.step()
        torch.get_device_module(device).synchronize()

    return steps


def milliseconds(steps):
    """The median of several rounds, after one in which it compiles."""
    times = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        steps(STEPS)
        times.append((time.perf_counter() - started) / STEPS * 1000)
    return statistics.median(times[1:])


def heads(names=HEADS, device="cuda"):
    columns = [f"{side}, {mode}" for side in ("TorchRec", "ours") for mode in MODES]
    with DocTable("heads", "head", "batch", *columns, "best against best") as table:
        for name in names:
            for size in BATCHES:
                times = []
                for build in (partial(TorchRecLoss, name), partial(our_loss, name, size)):
                    for mode in MODES:
                        torch.compiler.reset()
                        times.append(milliseconds(stepper(build(), mode, size, device)))
                ratio = min(times[: len(MODES)]) / min(times[len(MODES) :])
                table.add(name, f"{size:,}", *(f"{t:.2f}" for t in times), f"{ratio:.2f}x")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; milliseconds a step")
    heads(sys.argv[1:] or HEADS)
