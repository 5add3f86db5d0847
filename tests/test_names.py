"""Labels, dense groups, pooled fields and sequences go by name, from the loader to the bundle."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import clickrank
from clickrank.jobs.train import train
from clickrank.models.head import Needs
from clickrank.models.links import sigmoid
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.training.builder import build_layout, build_network
from clickrank.pipeline.training.export import export
from tests.support.data import job_of
from tests.support.logs import make_log, small
from tests.support.own_head import Attending
from tests.support.runs import assert_same_tensors, scored_rows

HEADS = "tests.support.own_head"
ATTENDING = {"model__name": f"{HEADS}:Attending", "features__sparse__2__max_length": 3}


def onnx_names(bundle):
    session = onnxruntime.InferenceSession(next(bundle.glob("*/head.onnx")))
    return [
        [value.name for value in side] for side in (session.get_inputs(), session.get_outputs())
    ]


@pytest.mark.parametrize("label", ["clicked", "pooled", "Klick: ja/nein?"])
def test_metrics_calibration_and_onnx_outputs_have_the_labels_name(label, tmp_path):
    make_log(1000).rename({"clicked": label}).write_csv(tmp_path / "log.csv")
    metrics = train(small(tmp_path / "log.csv", tmp_path / "out", data__label=label))
    for section in ("valid", "test", "calibration"):
        by_label = metrics[section].pop("labels")
        assert by_label == {label: metrics[section]}
    assert list(export(str(tmp_path / "out"), str(tmp_path / "bundle")).calibrations) == [label]
    assert onnx_names(tmp_path / "bundle") == [["pooled", "numbers"], [f"logits/{label}"]]


def test_a_head_of_ones_own_takes_several_labels(tmp_path):
    for name, rows, seed in (("log", 6000, 0), ("valid", 1500, 1), ("test", 1500, 2)):
        frame = make_log(rows, seed=seed).with_columns(cheap=pl.col("price").fill_null(9) < 4)
        frame.write_csv(tmp_path / f"{name}.csv")
    settings = {f"data__{name}": str(tmp_path / f"{name}.csv") for name in ("valid", "test")}
    settings |= {"model__name": f"{HEADS}:Towers", "train__epochs": 4, "train__learning_rate": 0.01}
    settings["data__labels"] = ["clicked", "cheap"]
    metrics = train(small(tmp_path / "log.csv", tmp_path / "out", **settings))
    export(str(tmp_path / "out"), str(tmp_path / "bundle"))
    assert onnx_names(tmp_path / "bundle")[1] == ["logits/clicked", "logits/cheap"]
    scorer = clickrank.load(tmp_path / "bundle")
    logits = scorer.logits_by_label(scorer.encoder.encode(frame)[0])
    found = metrics["test"]["labels"]
    for label, values in logits.items():
        assert found[label]["auc"] == pytest.approx(roc_auc_score(frame[label], values), abs=1e-4)
        expected = log_loss(frame[label], sigmoid(values))
        assert found[label]["logloss"] == pytest.approx(expected, abs=1e-5)
    assert 0.7 < metrics["test"]["auc"] == found["clicked"]["auc"] < 0.9 < found["cheap"]["auc"]
    np.testing.assert_array_equal(scorer.predict(frame), sigmoid(logits["clicked"]))


def test_logits_of_the_wrong_shape_are_named(log, tmp_path):
    with pytest.raises(UserError, match=r"logits of \{'clicked': \[250\]\}.*\[250, 1\]"):
        train(small(log, tmp_path, model__name=f"{HEADS}:Misshapen"))


@pytest.fixture(scope="module")
def attending(log, tmp_path_factory):
    """A trained head that reads a sequence: its folder, its config, and its bundle, loaded."""
    folder = tmp_path_factory.mktemp("attending")
    train(config := small(log, folder / "out", data__test=str(log), **ATTENDING))
    export(config.output, str(folder / "bundle"))
    return folder, config, clickrank.load(folder / "bundle")


@given(st.lists(st.lists(st.integers(0, 60), max_size=5), min_size=1, max_size=6))
def test_a_head_gets_each_ids_own_vector_by_name_and_in_order(attending, histories):
    _, config, scorer = attending
    items = list(range(len(histories)))
    frame = make_log(len(items)).with_columns(
        item=pl.Series(items), history=pl.Series(["|".join(map(str, ids)) for ids in histories])
    )
    (batch,) = scorer._pooler.batches(scorer._stacking.of(scorer.encoder.encode(frame)[0]), None)
    lengths = {"history": torch.from_numpy(batch["lengths/history"])}
    unpack = build_network(config.model, scorer.bundle.layout).unpack
    inputs, _ = unpack(torch.from_numpy(batch["pooled"]), {}, lengths, None, None)
    assert "history" not in inputs.pooled
    for item, ids, vectors, mask in zip(
        items, histories, *inputs.sequences["history"], strict=True
    ):
        assert inputs.pooled["item"][item].tolist() == scorer.embedding("item", item).tolist()
        assert mask.tolist() == [position < len(ids) for position in range(3)]
        assert vectors[mask].tolist() == [scorer.embedding("item", i).tolist() for i in ids[:3]]
        assert not vectors[~mask].any()


def test_a_sequence_is_served_as_it_was_trained(attending, log):
    folder, _, scorer = attending
    assert onnx_names(folder / "bundle")[0] == ["pooled", "numbers", "lengths/history"]
    served = scorer.predict(pl.read_csv(log, infer_schema=False))
    np.testing.assert_allclose(served, sigmoid(scored_rows(folder / "out")[0]), atol=1e-6)
    row = dict.fromkeys(scorer.columns) | {"item": 1}
    forward, backward = scorer.predict([row | {"history": h} for h in ("1|2|3", "3|2|1")])
    assert forward != backward


@pytest.mark.parametrize("placement", ["table_wise", "row_wise", "column_wise", "replicated"])
def test_a_sequence_trains_alike_on_two_ranks(placement, attending, log, ranks, tmp_path):
    settings = {"data__test": str(log), "sharding__tables": {"*": placement}, **ATTENDING}
    ranks(2).train(small(log, tmp_path, train__kernels="fused", **settings))
    assert_same_tensors(attending[0] / "out", tmp_path, 2e-4)


def test_a_sequence_needs_a_max_length(log, tmp_path):
    with pytest.raises(UserError, match=r"reads 'history' as a sequence.*max_length"):
        train(small(log, tmp_path, model__name=f"{HEADS}:Attending"))


def test_a_sequence_is_not_one_of_the_fields_that_a_head_counts(log, tmp_path):
    def needs(settings, fields):
        return Needs(vectors=fields, sequences=("history",))

    job = job_of(small(log, tmp_path, **ATTENDING))
    with patch.object(Attending, "needs", needs):
        pooled = build_layout(job.config, job.fitted, 2400).shape.pooled
    assert set(pooled.values()) == {len(pooled) * job.config.model.embedding_dim}


def test_a_bundle_whose_labels_are_damaged_is_refused(attending, tmp_path):
    manifest = shutil.copytree(attending[0] / "bundle", tmp_path / "bundle") / "bundle.json"
    stored = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(stored | {"calibrations": {"clickeb": {}}}))
    with pytest.raises(UserError, match="is damaged"):
        clickrank.load(tmp_path / "bundle")
