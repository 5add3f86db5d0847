"""A hand-made TorchRec loop, as its own examples have it, on batches held in memory.

stock_torchrec MODEL fp32|bf16 ENCODED.npz
"""

import os
import sys
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from sklearn.metrics import roc_auc_score
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from benchmarks.peers import common as c
from benchmarks.peers.torchrec_heads import Head


class Model(nn.Module):
    def __init__(self, name, sizes):
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(
                int(size), c.DIM, n, feature_names=[n], weight_init_min=-0.01, weight_init_max=0.01
            )
            for n, size in zip(c.IDS, sizes, strict=True)
        ]
        self.tables = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = Head(name)

    def forward(self, ids, numbers):
        return self.head(self.tables(ids).values(), numbers)


def batches(arrays, split):
    ids, numbers, labels = (
        torch.from_numpy(arrays[f"{split}_{kind}"]).split(c.BATCH)
        for kind in ("ids", "numbers", "labels")
    )
    jagged = [
        torchrec.KeyedJaggedTensor(
            c.IDS, i.T.flatten(), lengths=torch.ones(i.numel(), dtype=torch.int32)
        )
        for i in ids
    ]
    return list(zip(jagged, numbers, labels, strict=True))


def main(name, precision, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    arrays, bf16 = np.load(path), precision == "bf16"
    model = Model(name, arrays["sizes"])
    apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.02})
    fused = {n: ParameterConstraints(sharding_types=["table_wise"]) for n in c.IDS}
    planner = EmbeddingShardingPlanner(Topology(1, "cpu"), c.BATCH, constraints=fused)
    plan = planner.plan(model, torchrec.distributed.model_parallel.get_default_sharders())
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    adam = torch.optim.Adam(model.head.parameters(), fused=bf16)
    clock = c.Clock(len(arrays["train_labels"]))
    with suppress(c.Done):
        for ids, numbers, labels in batches(arrays, "train"):
            adam.zero_grad()
            with torch.autocast("cpu", enabled=bf16):
                loss = nn.functional.binary_cross_entropy_with_logits(sharded(ids, numbers), labels)
            loss.backward()
            adam.step()
            clock()
    with torch.no_grad(), torch.autocast("cpu", enabled=bf16):
        scores = torch.cat([sharded(ids, numbers) for ids, numbers, _ in batches(arrays, "test")])
    clock.report(roc_auc_score(arrays["test_labels"], scores.float()))


if __name__ == "__main__":
    main(*sys.argv[1:])
