"""The reference models' heads, made of TorchRec's own modules."""

import torch
from torch import nn
from torchrec.modules import crossnet
from torchrec.modules.mlp import MLP

from benchmarks.peers import common as c

CROSSES = {
    "dcn": lambda: crossnet.VectorCrossNet(c.WIDTH, c.CROSS_LAYERS),
    "dcn_v2": lambda: crossnet.CrossNet(c.WIDTH, c.CROSS_LAYERS),
    "low_rank": lambda: crossnet.LowRankCrossNet(c.WIDTH, c.CROSS_LAYERS, c.RANK),
    "mixture": lambda: crossnet.LowRankMixtureCrossNet(c.WIDTH, c.CROSS_LAYERS, c.EXPERTS, c.RANK),
}


class Head(nn.Module):
    """Its DeepFM has no linear weights for ids, which spares it a second lookup."""

    def __init__(self, name):
        super().__init__()
        self.mlp = nn.Sequential(MLP(c.WIDTH, c.MLP), nn.Linear(c.MLP[-1], 1))
        self.cross = (
            nn.Sequential(CROSSES[name](), nn.Linear(c.WIDTH, 1)) if name in CROSSES else None
        )

    def forward(self, pooled, numbers):
        joined = torch.cat([pooled, numbers], 1)
        if self.cross:
            return (self.mlp(joined) + self.cross(joined))[:, 0]
        v = pooled.unflatten(1, (len(c.IDS), -1))
        return self.mlp(joined)[:, 0] + 0.5 * (v.sum(1).square() - v.square().sum(1)).sum(1)
