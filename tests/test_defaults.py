"""What is chosen from the log, and that a model which was trained earlier keeps what it had."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
import torch

from clickrank.jobs.train import train
from clickrank.pipeline.checkpoints.index import FORMERLY_FIXED, Checkpoints
from clickrank.pipeline.checkpoints.shards import LocalShards
from clickrank.pipeline.training import loop
from clickrank.pipeline.training.averaging import WeightAverage
from clickrank.pipeline.training.model import ShardedModel
from tests.support.data import job_of
from tests.support.logs import configured, small
from tests.support.runs import assert_same_tensors, tensors_of


def bare(folder, columns, dense=(), **changes):
    """Only the required keys, for a synthetic log with these columns."""
    (rows := pl.DataFrame(columns)).write_parquet(log := folder / "log.parquet")
    features = {"dense": list(dense), "sparse": rows.drop("y", *dense).columns}
    given = {"data": {"train": str(log), "label": "y"}, "features": features}
    return configured(given, folder / "out", **changes)


def losses_of(config):
    train(config)
    return [loss for _, loss in Checkpoints(config.output).latest().trained.progress.losses]


@pytest.mark.parametrize("model", ["lr", "fm", "deepfm"])
@pytest.mark.parametrize("shape", ["a long list", "many fields"])
def test_training_is_stable_however_many_ids_a_row_has(model, shape, tmp_path):
    draw, rows = np.random.default_rng(0), 8000
    ids = draw.zipf(1.5, (rows, 256 if shape == "a long list" else 45)) % 500
    columns = {f"c{n}": own for n, own in enumerate(ids.T)}
    columns = {"seen": ids.tolist()} if shape == "a long list" else columns
    clicks = draw.random(rows) < np.where(ids[:, 0] == 1, 0.6, 0.3)
    config = bare(tmp_path, columns | {"y": clicks}, model__name=model, train__epochs=4)
    assert max(losses_of(config)) < 1  # a constant's is 0.68


def test_a_wide_model_gets_short_vectors_and_a_low_rank(tmp_path):
    draw = np.random.default_rng(0)

    def chosen(fields, **changes):
        columns = {f"c{n}": draw.integers(9, size=300) for n in range(fields)}
        model = job_of(bare(tmp_path, columns | {"y": np.arange(300) % 2}, **changes)).config.model
        return model.embedding_dim, model.cross_rank

    assert [chosen(4), chosen(20), chosen(40), chosen(200)] == [(16, 0), (16, 64), (8, 64), (4, 64)]
    assert chosen(40, model__cross_rank=0) == chosen(40, model__experts=2) == (8, 0)


def test_a_number_with_few_values_has_a_bucket_for_each_and_a_smooth_one_has_none(tmp_path):
    draw, rows = np.random.default_rng(0), 20_000
    columns = {"price": draw.integers(100, size=rows) * 1.5, "rate": draw.random(rows)}
    columns |= {"user": draw.integers(50, size=rows), "y": draw.integers(2, size=rows)}
    fields = job_of(bare(tmp_path, columns, ["price", "rate"])).fitted.fields
    assert [feature.transform for feature in fields.features.dense] == ["log+bucket", "log"]
    assert [len(scaling.edges) for scaling in fields.scalings] == [99, 31]


@pytest.mark.parametrize(("by", "share"), [("time", 0.9), ("fraction", 0)])
def test_ids_that_validation_shows_to_come_and_go_are_trained_as_unseen(by, share, tmp_path):
    draw, rows = np.random.default_rng(0), 24_000
    columns = {"article": np.arange(rows) // 100, "user": draw.zipf(1.1, rows)}
    columns |= {"y": draw.integers(2, size=rows), "at": 1_700_000_000 + np.arange(rows)}
    config = bare(tmp_path, columns, data__split__by=by, data__time="at")
    tables = job_of(config).fitted.tables
    assert tables["article"].stand_in_rate == pytest.approx(share, abs=0.01)
    assert tables["user"].stand_in_rate == 0


def test_a_user_who_has_a_history_is_not_trained_as_unseen(tmp_path):
    draw, rows = np.random.default_rng(0), 24_000
    columns = {"article": np.arange(rows) // 100, "user": np.arange(rows) // 50}
    columns |= {"y": draw.integers(2, size=rows), "at": 1_700_000_000 + np.arange(rows)}
    timed = {"data__split__by": "time", "data__time": "at"}
    config = bare(tmp_path, columns, features__histories=[{"of": "article", "by": "user"}], **timed)
    tables = job_of(config).fitted.tables
    assert tables["article"].stand_in_rate > 0.8 > 0.02 > tables["user"].stand_in_rate


def test_validation_keeps_the_mean_of_the_weights_and_training_goes_on_without_it(log, tmp_path):
    real, seen = ShardedModel.step, []

    def watched(self, batches):
        output = real(self, batches)
        seen.extend([self.network.bias.item()] * self.sharded.training)
        return output

    given = {"train__epochs": 3, "train__patience": 0}
    with patch.object(ShardedModel, "step", watched):
        train(small(log, tmp_path / "mean", **given))
    train(small(log, tmp_path / "last", train__average_weights=False, **given))
    mean, last = tensors_of(tmp_path / "mean"), tensors_of(tmp_path / "last")
    assert len(seen) == 30
    assert mean["network/bias"] == pytest.approx(np.mean(seen[21::2]), abs=1e-6)
    for key in ("network/bias", "tables/user/weight"):
        assert (mean[f"other/{key}"] == last[key]).all() and (mean[key] != last[key]).any()


def test_tied_weights_come_back_from_their_mean():
    state = dict.fromkeys(["network/a", "network/b"], LocalShards.whole(weight := torch.ones(2)))
    (average := WeightAverage(state)).add(state, 1)
    weight.fill_(3)
    average.add(state, 2)
    for expected in (2, 3):
        average.swap(state)
        assert weight.tolist() == [expected] * 2


def test_a_model_of_an_earlier_release_goes_on_with_its_full_crosses(log, tmp_path):
    """Its checkpoint lacks the keys that were not yet chosen from the log."""
    left_out = {"model": {"dropout": 0}, "train__decay": "none"}
    earlier = {key.replace(".", "__"): value for key, value in FORMERLY_FIXED.items()}
    train(small(log, tmp_path / "whole", **left_out, **earlier, train__epochs=2))
    train(small(log, tmp_path / "old", **left_out, **earlier))
    stored = Checkpoints(str(tmp_path / "old"))
    marker = json.loads((path := Path(stored.uri(stored.latest().name))).read_text())
    for key in FORMERLY_FIXED:
        del marker["trained"]["chosen"][key]
    config = marker["trained"]["config"]
    del config["model"]["vector_gain"], config["train"]["average_weights"]
    config["model"]["cross_rank"] = None
    path.write_text(json.dumps(marker))
    with patch.object(loop.Trainer, "_swap_average", None):
        train(small(log, tmp_path / "old", **left_out, train__epochs=2))
    assert_same_tensors(tmp_path / "whole", tmp_path / "old")
