"""On CUDA, against the CPU. And what can be checked of the CUDA path without a GPU."""

import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.environments import ROOT
from clickrank.jobs.train import train
from clickrank.models.norms import RankShare
from clickrank.models.tables import field_keys
from clickrank.pipeline.loading.reader import Reader
from clickrank.pipeline.training.batch import Batch
from clickrank.pipeline.training.builder import build_layout, build_network
from clickrank.pipeline.training.objective import Objective
from tests.support.data import collator_of, job_of
from tests.support.logs import MODELS, small
from tests.support.runs import assert_same_tensors, cli

HARD = {
    "data__weight": "weight",
    "model__batch_norm": True,
    "model__norm_slices": 2,
    "train__clip_norm": 5.0,
}
ONE_GPU = {"train__device": "cuda", "train__workers": 1}


def needs_gpus(count):
    skip = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")
    return lambda test: pytest.mark.gpu(skip(test))


@needs_gpus(1)
@pytest.mark.parametrize("model", MODELS)
def test_one_gpu_trains_like_the_cpu_and_its_checkpoint_loads_there(model, log, tmp_path):
    settings = {"model__name": model, "train__decay": "none", **HARD}
    train(small(log, tmp_path / "cpu", train__epochs=2, **settings))
    train(small(log, tmp_path / "gpu", **ONE_GPU, **settings))
    train(small(log, tmp_path / "gpu", train__epochs=2, **settings))
    assert_same_tensors(tmp_path / "cpu", tmp_path / "gpu", 1e-3)


@needs_gpus(2)
@pytest.mark.parametrize(
    "placement", ["table_wise", "row_wise", "column_wise", "table_row_wise", "replicated"]
)
def test_two_gpus_train_like_the_cpu(placement, log, tmp_path):
    train(small(log, tmp_path / "cpu", **HARD))
    sharded = {"train__device": "cuda", "train__workers": 2, "sharding__tables": {"*": placement}}
    train(small(log, tmp_path / "gpu", **sharded, **HARD))
    assert_same_tensors(tmp_path / "cpu", tmp_path / "gpu", 1e-3)


@needs_gpus(1)
@pytest.mark.parametrize(
    "faster",
    [
        {"train__precision": "bf16"},
        {"sharding__table_precision": "fp16"},
        {"train__compile": True},
        {"train__embedding_optimizer": "rowwise_adagrad"},
    ],
)
def test_the_faster_settings_on_a_gpu(faster, log, tmp_path):
    full, low = (
        train(small(log, tmp_path / name, **ONE_GPU, train__epochs=3, **changes))
        for name, changes in (("full", {}), ("low", faster))
    )
    assert low["test"]["auc"] == pytest.approx(full["test"]["auc"], abs=0.003)


@needs_gpus(1)
def test_tables_that_spill_to_host_memory_train_and_resume_alike(log, tmp_path):
    from clickrank.pipeline.training import sharding

    train(small(log, tmp_path / "cpu", train__epochs=2, train__decay="none"))
    with patch.object(sharding, "ON_DEVICE", sharding.BEHIND_CACHE):
        for epochs in (1, 2):
            train(
                small(
                    log,
                    tmp_path / "gpu",
                    **ONE_GPU,
                    train__epochs=epochs,
                    train__decay="none",
                )
            )
    assert_same_tensors(tmp_path / "cpu", tmp_path / "gpu", 1e-3)


def first_batch(config):
    job = job_of(config)
    layout = build_layout(job.config, job.fitted, job.splits.train.rows)
    arrays = next(Reader(job.splits.valid, collator_of(job, layout), 400).epoch())
    return job, layout, Batch.from_numpy(arrays, field_keys(layout), padded=True)


def test_record_stream_covers_every_tensor_of_a_batch(log, tmp_path):
    *_, batch = first_batch(small(log, tmp_path))
    recorded = []
    with patch.object(torch.Tensor, "record_stream", lambda tensor, _: recorded.append(id(tensor))):
        batch.record_stream(None)
    parts = (
        vars(batch),
        vars(batch.ids),
        batch.dense,
        batch.labels,
        batch.weights,
        batch.sequence_lengths,
    )
    tensors = [v for part in parts for v in part.values() if torch.is_tensor(v)]
    assert len(tensors) >= 8 and set(map(id, tensors)) <= set(recorded)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("model", MODELS)
def test_a_step_reads_nothing_back_and_its_operations_do_not_grow_with_the_features(
    model, log, tmp_path
):
    """The meta device holds no values, so anything that would sync with a GPU raises on it."""
    counts = []
    for number in (3, 40):
        features = {
            "dense": ["price"],
            "sparse": [{"name": f"n{i}", "column": "user"} for i in range(number)],
        }
        given = {"model__name": model, "model__cross_rank": 4, "features": features, **HARD}
        job, layout, batch = first_batch(small(log, tmp_path / str(number), **given))
        objective = Objective(
            build_network(job.config.model, layout).to("meta"),
            layout,
            job.config,
            job.splits.train,
            RankShare(400),
        )
        objective.in_field_order = lambda pooled: pooled
        pooled, batch = (
            torch.empty(400, layout.width, device="meta", requires_grad=True),
            batch.to("meta"),
        )
        with (
            patch("torch.autocast"),
            patch("torch.is_autocast_enabled", lambda _: False),
            Operations() as operations,
        ):
            objective(pooled, batch)[0].backward()
        counts.append(operations.count)
    print(f"{model}: {counts[0]} operations")
    assert np.ptp(counts) == 0 and counts[0] < 250


def test_the_benchmark_of_the_heads_needs_neither_fbgemm_nor_polars():
    script = """
import sys; sys.modules.update(fbgemm_gpu=None, polars=None, ray=None)
from benchmarks import heads
for name in heads.HEADS:
    for loss in (heads.TorchRecLoss(name), heads.our_loss(name, 32)):
        before = [parameter.clone() for parameter in loss.parameters()]
        heads.stepper(loss, "eager", 32, "cpu")(2)
        print(any((old != new).any() for old, new in zip(before, loss.parameters())))
"""
    assert cli("-c", script, command=[sys.executable], cwd=ROOT).stdout.split() == ["True"] * 10
