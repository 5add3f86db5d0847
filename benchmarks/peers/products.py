"""Only the matrix products of a training step, as torch does them: products MODEL PRECISION"""

import sys
from contextlib import suppress
from itertools import pairwise

import torch

from benchmarks.peers import common as c

ROWS = 50 * c.BATCH


def main(name, precision):
    shapes = list(pairwise([c.WIDTH, *c.MLP]))
    shapes += [(c.WIDTH, c.WIDTH)] * c.CROSS_LAYERS if name == "dcn_v2" else []
    kind = torch.bfloat16 if precision == "bf16" else torch.float32
    layers = [
        [torch.randn(size, dtype=kind) for size in ((c.BATCH, a), (b, a), (c.BATCH, b))]
        for a, b in shapes
    ]
    results = [[torch.empty_like(tensor) for tensor in layer] for layer in layers]
    clock = c.Clock(ROWS)
    with suppress(c.Done):
        while True:
            for (x, weight, grad), (d_x, d_weight, y) in zip(layers, results, strict=True):
                torch.mm(x, weight.T, out=y)
                torch.mm(grad, weight, out=d_x)
                torch.mm(grad.T, x, out=d_weight)
            clock()
    clock.report(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
