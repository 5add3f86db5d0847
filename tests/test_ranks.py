"""The number of ranks and the sharding plan change no result."""

import shutil

import numpy as np
import pytest

from clickrank.jobs.train import train
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.errors import Transient, UserError
from clickrank.pipeline.training.ranks import peer_failures
from tests.support.logs import MODELS, small, write_log
from tests.support.runs import assert_same_tensors, scored_rows, tensors_of

PLACEMENTS = ["table_wise", "row_wise", "column_wise", "replicated"]
# Unequal row weights, mean pooling, weighted ids, a shared table, batch norm, a short last batch.
HARD = {"data__weight": "weight", "model__batch_norm": True, "train__decay": "none"}
CLOSE = 2e-4


@pytest.fixture(scope="module")
def alone(log, tmp_path_factory):
    """One rank's output after one epoch and after two, for each model."""
    outputs = {}

    def output(model, epochs):
        if (model, epochs) not in outputs:
            folder = outputs[model, epochs] = tmp_path_factory.mktemp(model)
            train(small(log, folder, model__name=model, train__epochs=epochs, **HARD))
        return outputs[model, epochs]

    return output


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("model", MODELS)
def test_each_placement_trains_like_one_rank_and_loads_on_any_number(
    model, placement, log, alone, ranks, tmp_path
):
    pinned = {"model__name": model, "sharding__tables": {"*": placement}, **HARD}
    ranks(2).train(small(log, tmp_path / "2", **pinned))
    placed = Checkpoints(str(tmp_path / "2")).latest().trained.placements
    assert all(text.startswith(placement) for text in placed.values())
    assert_same_tensors(alone(model, 1), tmp_path / "2", CLOSE)
    for count in (1, 3):
        shutil.copytree(tmp_path / "2", tmp_path / str(count))
    following = PLACEMENTS[(PLACEMENTS.index(placement) + 1) % len(PLACEMENTS)]
    for count, run in ((1, train), (2, ranks(2).train), (3, ranks(3).train)):
        pinned["sharding__tables"] = {"*": following} if count > 1 else {}
        run(small(log, tmp_path / str(count), train__epochs=2, **pinned))
        assert_same_tensors(alone(model, 2), tmp_path / str(count), CLOSE)


@pytest.mark.parametrize(
    "variant",
    [
        {"model__cross_rank": 3, "model__structure": "stacked"},
        {"model__experts": 2, "model__cross_rank": 3},
        {"model__experts": 2, "model__gate": "sigmoid", "model__structure": "stacked"},
        {"model__name": "dcn", "model__structure": "stacked", "features__sparse__0__dim": 10},
        {"train__clip_norm": 0.05, "train__warmup_steps": 3, "data__keep_negatives": 0.5},
        {"model__name": "ffm", "model__embedding_dim": 160},  # wider than one FBGEMM table
    ],
    ids=str,
)
def test_variants_train_alike_under_the_planner(variant, log, ranks, tmp_path):
    settings = {"model__name": "dcn_v2", **HARD, **variant}
    one = train(small(log, tmp_path / "1", **settings))
    two = ranks(2).train(small(log, tmp_path / "2", **settings))
    assert_same_tensors(tmp_path / "1", tmp_path / "2", CLOSE)
    assert two["test"]["logloss"] == pytest.approx(one["test"]["logloss"], abs=1e-5)


@pytest.mark.parametrize(("slices", "count"), [(8, 2), (2, 2), (8, 3), (6, 3)])
def test_batch_norm_has_the_same_slices_on_any_number_of_ranks(slices, count, log, ranks, tmp_path):
    settings = {**HARD, "model__norm_slices": slices, "train__batch_size": 264, "train__epochs": 2}
    train(small(log, tmp_path / "1", **settings))
    ranks(count).train(small(log, tmp_path / "n", **settings))
    assert_same_tensors(tmp_path / "1", tmp_path / "n", CLOSE)


@pytest.mark.parametrize(
    "model",
    [{"model__name": "deepfm"}, {"model__name": "ffm", "model__embedding_dim": 160}],
    ids=str,
)
def test_rowwise_adagrad_trains_alike_and_loads_under_any_plan(model, log, ranks, tmp_path):
    settings = {**HARD, **model, "train__embedding_optimizer": "rowwise_adagrad"}
    train(small(log, tmp_path / "1", train__epochs=3, **settings))
    for epochs, placement in enumerate(["row_wise", "table_wise"], 1):
        pinned = {"sharding__tables": {"*": placement}, "train__epochs": epochs}
        ranks(1 + epochs).train(small(log, tmp_path / "n", **settings, **pinned))
    train(small(log, tmp_path / "n", train__epochs=3, **settings))
    assert_same_tensors(tmp_path / "1", tmp_path / "n", CLOSE)
    sums = tensors_of(tmp_path / "n")["tables/user/adagrad"]
    assert sums.shape[1] == 1 + (model["model__name"] == "ffm") and sums.std() > 0
    with pytest.raises(UserError, match=r"column_wise, which needs train\.embedding_optimizer"):
        train(small(log, tmp_path / "x", sharding__tables={"user": "column_wise"}, **settings))


@pytest.mark.parametrize("placement", PLACEMENTS[:3])
def test_a_bf16_exchange_changes_only_the_rounding(placement, log, alone, ranks, tmp_path):
    halved = {"sharding__exchange_precision": "bf16", "sharding__tables": {"*": placement}}
    ranks(2).train(small(log, tmp_path, model__name="deepfm", **HARD, **halved))
    exact, rounded = (scored_rows(output)[0] for output in (alone("deepfm", 1), tmp_path))
    assert 1e-5 < np.abs(exact - rounded).max() < 0.02


@pytest.mark.parametrize(("rows", "batch", "count"), [(9, 4, 2), (9, 4, 3), (9, 8, 2), (9, 2, 3)])
def test_uneven_batches_count_each_row_once(rows, batch, count, ranks, tmp_path):
    log = write_log(tmp_path / "log.csv", rows)
    settings = {"data__valid": str(log), "data__test": str(log), "train__batch_size": batch}
    # Normalizing over a handful of rows magnifies rounding.
    settings |= {**HARD, "model__batch_norm": batch > 2, "train__learning_rate": 1e-5}
    one = train(small(log, tmp_path / "1", **settings))
    many = ranks(count).train(small(log, tmp_path / "n", **settings))
    assert [many[split]["rows"] for split in ("train", "valid", "test")] == [rows] * 3
    assert many["train"]["steps"] == one["train"]["steps"] == -(-rows // batch)
    for ours, theirs in zip(scored_rows(tmp_path / "1"), scored_rows(tmp_path / "n"), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_a_loss_that_is_not_finite_stops_all_ranks_and_commits_nothing(ranks, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("clicked,user,x\n" + "1,a,1e38\n0,b,-1e38\n" * 200)
    features = {"sparse": ["user"], "dense": [{"name": "x", "transform": "none"}]}
    config = small(log, tmp_path / "out", features=features, model__name="dcn_v2")
    with pytest.raises(UserError, match="no longer finite"):
        ranks(2).train(config)
    assert not any(Checkpoints(config.output).names().values())


def test_half_precision_tables_are_stored_so_and_learn(log, ranks, tmp_path):
    full = train(small(log, tmp_path / "full", train__epochs=3))
    half = ranks(2).train(
        small(log, tmp_path / "half", train__epochs=3, sharding__table_precision="fp16")
    )
    assert half["test"]["auc"] == pytest.approx(full["test"]["auc"], abs=0.003)
    tensors = Checkpoints(str(tmp_path / "half")).latest().tensors
    assert tensors["tables/user/weight"].dtype == "float16"


def test_every_wait_that_gloo_fails_is_put_down_to_a_lost_rank():
    with pytest.raises(Transient, match="died or is stuck"), peer_failures():
        raise RuntimeError("Application timeout caused pair closure")
