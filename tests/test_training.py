"""The loop: schedules, stopping, resuming and checkpoints."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import clickrank
from clickrank.jobs.train import train
from clickrank.pipeline import defaults
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.job import for_evaluation, for_training
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training.launch import run_alone
from clickrank.pipeline.training.model import ShardedModel
from clickrank.pipeline.training.optimizers import schedule
from tests.support.logs import small, small_settings, write_log
from tests.support.runs import assert_same_tensors, tensors_of

NOISY = {
    "model__dropout": 0.3,
    "model__batch_norm": True,
    "train__epochs": 3,
    "train__checkpoint_every": 3,
}
NOISY |= {"train__validate_every": 7, "train__patience": 0}


class Killed(BaseException):
    pass


def train_until(config, step):
    """Dies in the middle of a step, with batches prefetched and queued in the pipeline."""
    real, taken = ShardedModel.step, []

    def dying(self, batches):
        taken.extend([1] * self.sharded.training)
        if len(taken) > step:
            raise Killed
        return real(self, batches)

    with patch.object(ShardedModel, "step", dying), pytest.raises(Killed):
        train(changed(config, {"train.checkpoint_mode": "in_place"}))


@pytest.fixture(scope="module")
def unbroken(log, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    return output, train(small(log, output, **NOISY))


@pytest.mark.parametrize("deaths", [[2], [4], [11, 8], [29]], ids=str)
def test_a_rerun_continues_to_the_same_bits(deaths, log, unbroken, tmp_path):
    config = small(log, tmp_path, **NOISY)
    for step in deaths:
        train_until(config, step)
    assert train(config)["test"] == unbroken[1]["test"]
    assert_same_tensors(unbroken[0], tmp_path)


def newest(output):
    return Path(output, "checkpoints", Checkpoints(str(output)).latest().name)


def flip_a_bit(folder):
    content = bytearray((folder / "rank0-0.bin").read_bytes())
    content[100] ^= 1
    (folder / "rank0-0.bin").write_bytes(content)


DAMAGE = {
    "bit": flip_a_bit,
    "cut": lambda folder: (folder / "rank0-0.bin").write_bytes(b"short"),
    "gone": lambda folder: (folder / "rank0-0.bin").unlink(),
    "marker": lambda folder: (folder / "checkpoint.json").write_text('{"format": 1, "na'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_previous_one_used(
    damage, log, unbroken, tmp_path, capsys
):
    config = small(log, tmp_path, **NOISY)
    train_until(config, 13)
    DAMAGE[damage](folder := newest(tmp_path))
    train(config)
    errors = capsys.readouterr().err
    assert folder.name in errors and "Continuing from step 9" in errors
    assert_same_tensors(unbroken[0], tmp_path)


def test_with_no_whole_checkpoint_nothing_is_overwritten(log, tmp_path):
    train(config := small(log, tmp_path))
    flip_a_bit(newest(tmp_path))
    with pytest.raises(UserError, match=r"No checkpoint .* is whole"):
        train(config)
    assert train(config, restart=True)["test"]["auc"] > 0.6


def test_early_stopping_keeps_the_best_and_prunes_the_rest(log, tmp_path):
    overfit = {
        "embedding_penalty": 0,
        "linear_penalty": 0,
        "learning_rate": 0.05,
        "patience": 4,
        "plateau_factor": 0.9,
    }
    config = small(
        log,
        tmp_path,
        train__epochs=60,
        train__checkpoint_every=5,
        **{f"train__{k}": v for k, v in overfit.items()},
    )
    metrics, stored = train(config), Checkpoints(str(tmp_path))
    at = stored.latest().trained.progress
    assert at.step < 600 and at.since_best == 4 and at.rate_scale < 0.66
    losses = [validation.metrics["logloss"] for validation in at.validations]
    assert at.best.metrics["logloss"] == min(losses) < losses[-1]
    assert metrics["valid"]["auc"] == pytest.approx(at.best.metrics["auc"], abs=1e-6)
    assert [int(name[:10]) for name in stored.names()] == [at.step, at.step - 5, at.best.step]
    assert train(config)["train"]["steps"] == at.step


def test_stored_things_hold_no_pickle_and_newer_formats_are_refused(unbroken, tmp_path):
    kinds = {
        path.suffix
        for path in unbroken[0].rglob("*")
        if path.is_file() and "tfevents" not in path.name
    }
    assert kinds == {".json", ".bin", ".parquet", ".yaml", ".html"}
    shutil.copytree(unbroken[0], tmp_path / "copy")
    marker = newest(tmp_path / "copy") / "checkpoint.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="newer clickrank"):
        Checkpoints(str(tmp_path / "copy")).latest()


def test_a_missing_tensor_is_an_error(log, tmp_path):
    train(config := small(log, tmp_path))
    checkpoint = Checkpoints(str(tmp_path)).latest()
    del checkpoint.tensors["tables/user/adagrad"]
    checkpoint.checksum = checkpoint.sealed()
    (newest(tmp_path) / "checkpoint.json").write_text(checkpoint.model_dump_json())
    with pytest.raises(UserError, match="has no tables/user/adagrad"):
        train(config)


def test_a_changed_config_or_log_is_refused_with_the_difference(tmp_path):
    log = write_log(tmp_path / "log.csv", 600)
    first = train(small(log, tmp_path / "out"))
    with pytest.raises(UserError, match=r"model\.embedding_dim: 6 -> 8.*--restart"):
        train(small(log, tmp_path / "out", model__embedding_dim=8))
    with pytest.raises(UserError, match=r"features\.sparse\.2\.pooling: mean -> sum"):
        train(small(log, tmp_path / "out", features__sparse__2__pooling="sum"))
    moved = shutil.copy(log, tmp_path / "moved.csv")
    write_log(log, 600, seed=1)
    with pytest.raises(UserError, match=r"other rows than data\.train"):
        train(small(log, tmp_path / "out"))
    with pytest.raises(UserError, match="may have been trained on"):
        for_evaluation(small(log, tmp_path / "out"))
    assert train(small(moved, tmp_path / "out"))["test"] == first["test"]
    assert (
        run_alone(for_evaluation(small(moved, tmp_path / "out", data__test=str(log))))["test"][
            "rows"
        ]
        == 600
    )


def test_the_later_of_two_jobs_takes_over(log, unbroken, tmp_path):
    config = small(log, tmp_path, **NOISY)
    earlier = for_training(small(log, tmp_path, **NOISY | {"train__epochs": 4}))
    later = for_training(config)
    run_alone(later)
    kept = Checkpoints(str(tmp_path)).names()
    with pytest.raises(UserError, match="Another job has taken over"):
        run_alone(earlier)
    assert [
        name for name, committed in Checkpoints(str(tmp_path)).names().items() if committed
    ] == list(kept)
    assert_same_tensors(unbroken[0], tmp_path)


def test_schedules():
    def rates(**settings):
        return [schedule(TrainSettings(**settings), step, 8) for step in range(8)]

    assert rates(warmup_steps=3, decay="none") == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert rates(decay="linear", decay_from=0.5) == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates(decay="cosine", decay_from=0)[4] == pytest.approx(0.5)


def test_rates_clipping_and_the_penalty_reach_the_tables(log, tmp_path):
    def size(name, **changes):
        train(
            small(log, tmp_path / name, model__name="lr", train__initial_accumulator=30, **changes)
        )
        return np.abs(tensors_of(tmp_path / name)["tables/user/weight"]).mean()

    plain = size("plain")
    assert size("warmup", train__warmup_steps=1000) < 0.05 * plain
    assert size("clipped", train__clip_norm=0.01) < 0.1 * plain
    assert size("penalty", train__linear_penalty=300) < 0.7 * plain


def test_a_head_of_ones_own_trains_exports_and_scores(log, ranks, tmp_path):
    settings = small_settings(log, tmp_path / "out")
    overrides = {"model.name": "tests.support.own_head:Gated", "model.options": {"hidden": 5}}
    one = clickrank.run(settings, overrides)
    two = ranks(2).train(small(log, tmp_path / "two", **overrides))
    assert two["test"]["logloss"] == pytest.approx(one["test"]["logloss"], abs=1e-5)
    clickrank.export(settings, tmp_path / "bundle")
    model = clickrank.load(tmp_path / "bundle")
    assert 0 < model.predict([dict.fromkeys(model.columns) | {"user": "u1"}])[0] < 1
    with pytest.raises(UserError, match="cannot import 'nowhere:Head'"):
        clickrank.run(settings, {"model.name": "nowhere:Head"}, restart=True)


def sized(rows, clicks):
    return Split(
        folder="",
        segments=[],
        counts=[rows],
        clicks=clicks,
        weight=rows,
        impressions=rows,
        totals=[],
    )


def test_tables_learn_more_slowly_by_default_among_many_fields(log, tmp_path):
    def rate(name, fields):
        features = {"sparse": [{"name": f"n{i}", "column": "user"} for i in range(fields)]}
        config = small(log, tmp_path, features=features, model={"name": name})
        return defaults.choose(config, sized(100_000, 20_000))["train.embedding_learning_rate"]

    assert rate("fm", 4) == rate("fm", 20) > 10 * rate("fm", 200) > 0
    assert rate("lr", 4) == rate("lr", 40) == 5 * rate("lr", 200)


def test_defaults_suit_small_and_huge_logs_and_are_printed_and_stored(log, tmp_path, capsys):
    config = small(log, tmp_path, train={}, model={})
    tiny, huge = (defaults.choose(config, sized(rows, rows // 30)) for rows in (10_000, 10**9))
    assert tiny["train.batch_size"] <= 256 and tiny["train.epochs"] >= 5
    assert huge["train.batch_size"] >= 4096 and huge["train.epochs"] == 1
    assert huge["features.min_count"] >= tiny["features.min_count"] > 1
    train(config)
    assert "train.batch_size=" in capsys.readouterr().err
    assert "embedding_penalty: " in (tmp_path / "config.yaml").read_text()
    with patch.object(defaults, "choose", lambda *_: huge):  # as a later release might
        assert for_training(config).config.train.batch_size <= 256
