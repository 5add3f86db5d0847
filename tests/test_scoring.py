"""Training, `predict`, `serve` and the API give one score for one raw row."""

import json
import shutil
import sys
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient
from safetensors.numpy import load_file

import clickrank
from clickrank.jobs import explain, predict
from clickrank.jobs.train import train
from clickrank.models.catalogue import spec_of
from clickrank.models.links import sigmoid
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.serving import predict as batch
from clickrank.pipeline.serving.bundle import find_bundle
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.http import create_app
from clickrank.pipeline.serving.importance import LabelledSample
from clickrank.pipeline.sources import mixed
from clickrank.pipeline.sources.hints import NO_HINTS
from clickrank.pipeline.training import export as exporting
from clickrank.pipeline.training import onnx_graph
from clickrank.pipeline.training.export import export
from tests.support.logs import MODELS, make_log, small
from tests.support.runs import cli, refusal, scored_rows, tensors_of

ODD = [
    {"user": "never seen", "item": 999, "history": "998|1", "price": 1e30},
    dict.fromkeys(["user", "item", "history", "tags", "tag_weights", "price", "age", "time"]),
    {"user": "", "history": "", "tags": "", "tag_weights": "", "price": -5.0},
]
ROWS = make_log(200, seed=3)
ROWS = pl.DataFrame([ROWS.row(0, named=True) | odd for odd in ODD] + ROWS.to_dicts(), ROWS.schema)
VARIANTS = {"dcn_v2 mixture": {"model__experts": 2, "model__structure": "parallel"}}


@pytest.fixture(scope="module")
def exported(log, tmp_path_factory):
    """A model's folder, with `test.csv`, `out` and `bundle`."""
    folders = {}

    def folder_of(model):
        if model not in folders:
            folder = folders[model] = tmp_path_factory.mktemp("model")
            ROWS.write_csv(folder / "test.csv")
            changes = {
                "model__name": model.split()[0],
                "model__batch_norm": True,
                "model__dropout": 0.2,
            }
            changes |= {"data__test": str(folder / "test.csv"), "data__keep_negatives": 0.7}
            train(
                small(
                    log,
                    folder / "out",
                    train__precision="auto",
                    **changes,
                    **VARIANTS.get(model, {}),
                )
            )
            with patch.object(exporting, "VALUES_AT_ONCE", 100):
                exporting.export(str(folder / "out"), str(folder / "bundle"))
        return folders[model]

    return folder_of


def scores_from(bundle, log, target, *keep, tolerance=0):
    predict.main(str(bundle), str(log), str(target), list(keep), tolerance, [])
    return (
        pl.read_parquet(target)
        if target.suffix == ".parquet"
        else pl.read_csv(target, infer_schema=False)
    )


@pytest.mark.parametrize("model", [*MODELS, *VARIANTS])
def test_every_way_of_scoring_agrees_with_training(model, exported, tmp_path):
    folder = exported(model)
    expected, scorer = sigmoid(scored_rows(folder / "out")[0]), clickrank.load(folder / "bundle")
    client = TestClient(create_app(Follower(str(folder / "bundle")), 1000, 10**6))
    lists = ROWS.with_columns(pl.col("history", "tags", "tag_weights").str.split("|"))
    found = {
        "predict": scores_from(folder / "bundle", folder / "test.csv", tmp_path / "p.parquet")[
            "probability"
        ],
        "serve": client.post("/predict", json={"rows": ROWS.to_dicts()}).json()["probabilities"],
        "polars": scorer.predict(ROWS),
        "arrow": scorer.predict(lists.to_arrow()),
        "pandas": scorer.predict(lists.to_pandas()),
        "pandas records": scorer.predict(lists.to_pandas().to_dict("records")),
        "one by one": [scorer.predict([row])[0] for row in lists.to_dicts()],
    }
    assert expected.std() > 0.01
    for way, probabilities in found.items():
        np.testing.assert_allclose(probabilities, expected, atol=1e-5, rtol=0, err_msg=way)


@pytest.mark.parametrize(("precision", "margin"), [("fp16", 1e-3), ("int8", 5e-3)])
def test_smaller_tables(precision, margin, exported, tmp_path):
    folder = exported("deepfm")
    bundle = exporting.export(str(folder / "out"), str(tmp_path), precision)
    full, small_ = (clickrank.load(path) for path in (folder / "bundle", tmp_path))
    assert 0 < np.abs(full.predict(ROWS) - small_.predict(ROWS)).max() < margin
    assert (
        bundle.files["tables.safetensors"].size
        < 0.65 * full.bundle.files["tables.safetensors"].size
    )


def test_a_bundle_is_standard_files_and_embeddings_are_the_trained_ones(exported):
    folder = exported("fm")
    files, _ = find_bundle(str(folder / "bundle"))
    trained = tensors_of(folder / "out")["tables/items/weight"]
    np.testing.assert_array_equal(
        load_file(f"{files}/tables.safetensors")["items/rows"], trained[:, :7]
    )
    scorer = clickrank.load(folder / "bundle")
    vector = scorer.embedding("item", 3)
    assert (
        vector.tolist() == scorer.embedding("history", "3").tolist()
        and vector.tolist() in trained[1:, :6].tolist()
    )
    assert scorer.embedding("item", "unseen").tolist() == trained[0, :6].tolist()
    with pytest.raises(UserError, match="Did you mean 'item'"):
        scorer.embedding("itme", 3)


def test_calibration_is_carried_and_applied_once(log, tmp_path):
    make_log(3000, seed=1, bias=1.0).write_csv(held := tmp_path / "held.csv")
    config = small(
        log, tmp_path / "out", model__name="lr", data__valid=str(held), data__keep_negatives=0.5
    )
    assert train(config)["calibration"]["intercept"] > 0.5
    exporting.export(config.output, str(tmp_path / "bundle"))
    rows = pl.read_csv(held)
    assert clickrank.load(tmp_path / "bundle").predict(rows).mean() == pytest.approx(
        rows["clicked"].mean(), abs=1e-4
    )


def test_scores_keep_their_keys_and_a_bad_row_shifts_nothing(exported, tmp_path, capsys):
    bundle, keyed = (
        exported("lr") / "bundle",
        ROWS.with_columns(key=pl.format(" 00{} ", pl.int_range(pl.len()))),
    )
    (tmp_path / "in").mkdir()
    lines = keyed[:100].write_csv().splitlines()
    lines[8] = "not,a,row"
    (tmp_path / "in/a.csv").write_text("\n".join(lines))
    keyed[100:].drop("clicked").write_ndjson(tmp_path / "in/b.jsonl")
    with pytest.raises(UserError, match=r"a\.csv, line 9: expected 13 cells.*--max-bad-rows"):
        scores_from(bundle, tmp_path / "in", tmp_path / "p.csv", "key")
    assert not (tmp_path / "p.csv").exists()
    expected = keyed.select("key", probability=clickrank.load(bundle).predict(ROWS))
    found = scores_from(bundle, tmp_path / "in", tmp_path / "p.csv", "key", tolerance=1)
    assert "line 9" in capsys.readouterr().err and found.row(7) == (None, None)
    found = found.with_columns(pl.col("probability").cast(float))
    assert found.drop_nulls()["key"].equals(pl.concat([expected[:7], expected[8:]])["key"])
    np.testing.assert_allclose(found["probability"][8:], expected["probability"][8:], atol=1e-6)
    on_ray = "from clickrank.pipeline.serving import predict as p"
    on_ray += "; p.WORTH_RAY_BYTES = 0; p.PIECE_BYTES = 4000"
    on_ray += "; from clickrank.jobs.cli import main; main()"
    arguments = [
        "predict",
        bundle,
        tmp_path / "in",
        "--to",
        tmp_path / "r.parquet",
        "--keep",
        "key",
        "--max-bad-rows",
        1,
    ]
    assert "Starting Ray" in cli(*arguments, command=[sys.executable, "-c", on_ray]).stderr
    assert pl.read_parquet(tmp_path / "r.parquet")["key"].equals(found["key"])
    np.testing.assert_allclose(
        pl.read_parquet(tmp_path / "r.parquet")["probability"], found["probability"], atol=1e-6
    )


def test_kept_text_is_no_formula_in_csv_and_is_untouched_in_parquet(exported, tmp_path):
    risky = ["=1+1", " =A1", "@SUM(A1)", "+cmd|' /C calc'!A0", "-2+f(3)", "-1\n+f(3)"]
    plain = ["-5", "+1.5e-3", "-Ab_3", "a=b", "me@example.com", "+44 20 7946"]
    ROWS[:12].with_columns(key=pl.Series(risky + plain)).write_csv(log := tmp_path / "a.csv")
    bundle = exported("lr") / "bundle"
    in_csv, in_parquet = (
        scores_from(bundle, log, tmp_path / name, "key")["key"].to_list()
        for name in ("p.csv", "p.parquet")
    )
    assert in_csv == ["'" + text for text in risky] + plain and in_parquet == risky + plain


def test_kept_parquet_columns_keep_their_types_and_an_empty_log_is_no_error(exported, tmp_path):
    bundle, rows = (
        exported("lr") / "bundle",
        ROWS.with_columns(at=pl.from_epoch("time"), seen=pl.concat_list("item")),
    )
    rows.write_parquet(tmp_path / "a.parquet")
    with patch.object(batch, "ROW_GROUP_ROWS", 50):
        found = scores_from(
            bundle, tmp_path / "a.parquet", tmp_path / "p.parquet", "at", "seen", "item"
        )
    assert found.drop("probability").equals(rows.select("at", "seen", "item"))
    rows[:0].write_parquet(tmp_path / "a.parquet")
    assert scores_from(bundle, tmp_path / "a.parquet", tmp_path / "p.parquet").shape == (0, 1)
    assert "has no column 'nope'" in refusal(
        "predict", bundle, tmp_path / "a.parquet", "--to", tmp_path / "x.csv", "--keep", "nope"
    )


@pytest.mark.parametrize(
    ("first", "later", "written"),
    [
        (pl.Series([1]), pl.Series(["007"]), None),
        (pl.Series([True]), pl.Series([5]), None),
        (pl.Series([1.0], dtype=pl.Float32), pl.Series([2.0**24 + 1]), None),
        (pl.Series([1]), pl.Series(["7"]), [1, 7]),
        (pl.Series(["a"]), pl.Series([7]), ["a", "7"]),
        (pl.Series(["a"]), pl.Series(["b"], dtype=pl.Categorical), ["a", "b"]),
        (pl.Series([0.5]), pl.Series([None]), [0.5, None]),
        (pl.Series([0.5]), pl.Series([np.inf], dtype=pl.Float32), [0.5, np.inf]),
    ],
)
def test_a_kept_value_is_never_changed_to_fit_an_earlier_file(
    first, later, written, exported, tmp_path
):
    (logs := tmp_path / "in").mkdir()
    ROWS[3].with_columns(key=first).write_parquet(logs / "a.parquet")
    ROWS[4].with_columns(key=later).write_parquet(logs / "b.parquet")
    arguments = exported("lr") / "bundle", logs, tmp_path / "p.parquet", "key"
    if written:
        assert scores_from(*arguments)["key"].to_list() == written
    else:
        with pytest.raises(UserError, match=r"differ in type.*'key' has values"):
            scores_from(*arguments)


@pytest.mark.parametrize("other", [[3], [0.5], [2**63 + 1, 2], [{"a": 1}, [2], "b", None]])
def test_a_kept_json_list_is_written_as_it_came(other, exported, tmp_path):
    keys, log = [[1, 2], other], tmp_path / "a.jsonl"
    log.write_text("".join(json.dumps(ROWS.row(3, named=True) | {"key": k}) + "\n" for k in keys))
    found = scores_from(exported("lr") / "bundle", log, tmp_path / "p.parquet", "key")
    assert found["key"].to_list() == list(map(json.dumps, keys))


def test_a_kept_column_of_numbers_and_text_loses_neither():
    assert batch._kept(mixed.from_values("id", [3, "a"]), NO_HINTS).to_list() == ["3", "a"]


def test_scoring_imports_no_torch_or_ray_and_starts_nothing(exported, tmp_path):
    folder = exported("deepfm")
    script = "import sys; sys.modules.update(torch=None, torchrec=None, ray=None)"
    script += "; from clickrank.jobs.cli import main; main()"
    done = cli(
        "predict",
        folder / "bundle",
        folder / "test.csv",
        "--to",
        tmp_path / "p.csv",
        command=[sys.executable, "-c", script],
    )
    assert "Wrote 203 rows" in done.stdout


def test_a_misspelt_feature_is_never_scored_as_missing(exported):
    scorer, row = clickrank.load(exported("lr") / "bundle"), ROWS.row(5, named=True)
    misspelt = {key.replace("user", "usr"): value for key, value in row.items()}
    with pytest.raises(UserError, match=r"no column 'user'\. Did you mean 'usr'"):
        scorer.predict(pl.DataFrame([misspelt]))
    with pytest.raises(
        UserError, match=r"Row 1: 'usr' is no feature of this model\. Did you mean 'user'"
    ):
        scorer.predict([row, misspelt])
    priceless = {key: value for key, value in row.items() if key in {*scorer.columns} - {"price"}}
    assert scorer.predict([priceless | {"clicked": 1}]) == scorer.predict([row | {"price": None}])
    with pytest.raises(UserError, match=r"'cost' is no feature.*send it as null"):
        scorer.predict([priceless | {"cost": 1}])


@pytest.mark.parametrize("file", ["tables.safetensors", "ids.bin", "head.onnx"])
def test_a_damaged_bundle_is_refused(file, exported, tmp_path):
    shutil.copytree(exported("lr") / "bundle", tmp_path / "bundle")
    (path,) = tmp_path.glob(f"bundle/*/{file}")
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(UserError, match=f"{file} is damaged"):
        clickrank.load(tmp_path / "bundle")


def test_a_bundle_names_its_origin_but_no_local_code(exported):
    folder = exported("lr")
    assert json.loads((folder / "bundle/bundle.json").read_text())["origin"]["output"] == str(
        folder / "out"
    )
    assert b"site-packages" not in next(folder.glob("bundle/*/head.onnx")).read_bytes()


@pytest.mark.parametrize("model", MODELS)
def test_explain_finds_what_was_planted(model, exported, log, capsys):
    explain.main(str(exported(model) / "bundle"), str(log), 8, 3000, [])
    importances, *weights = capsys.readouterr().out.strip().split("\n\n")
    assert {line.split()[0] for line in importances.splitlines()[2:4]} == {"user", "item"}
    assert "user=u" in weights[0] or "item=" in weights[0]
    assert (len(weights) == 2 and " & " in weights[1]) == (
        model == "poly2" or bool(spec_of(model).second_order)
    )


@pytest.mark.parametrize("model", ["poly2", "fm", "ffm"])
def test_an_explained_pair_is_that_pairs_share_of_the_logit(model, log, tmp_path):
    features = {
        "sparse": [{"name": name, "separator": "|"} for name in ("country", "user", "item")]
    }
    train(
        config := small(
            log,
            tmp_path / "out",
            model__name=model,
            features=features,
            train__epochs=3,
            evaluation__calibrate=False,
        )
    )
    exporting.export(config.output, str(tmp_path / "bundle"))
    scorer = clickrank.load(tmp_path / "bundle")
    explainer = explain.Explainer(
        LabelledSample(
            scorer, explain.find_files([str(log)], ""), scorer.bundle.encoder.written, 3000
        )
    )
    for pair in explainer.pairs(3):
        first, second = (dict([side.split("=")]) for side in pair.what.split(" & "))
        nulls = dict.fromkeys(scorer.columns)
        p = scorer.predict([nulls | row for row in (first | second, first, second, {})])
        assert np.log(p / (1 - p)) @ [1, -1, -1, 1] == pytest.approx(pair.weight, abs=1e-5)


def test_a_graph_that_is_traced_once_gets_each_models_own_weights(log, tmp_path):
    graphs, rows = [], pl.read_csv(log)
    for seed in range(2):
        train(small(log, tmp_path / str(seed), train__seed=seed, train__epochs=1 + seed))
    with patch.object(onnx_graph, "_trace", wraps=onnx_graph._trace) as trace:
        for seed, traced_before in ((0, False), (1, True), (1, False)):
            if not traced_before:
                onnx_graph._last_traced.clear()
            export(str(tmp_path / str(seed)), str(tmp_path / "bundle"))
            graphs.append(clickrank.load(tmp_path / "bundle").predict(rows))
    assert trace.call_count == 2 and np.abs(graphs[0] - graphs[1]).max() > 0.01
    np.testing.assert_array_equal(graphs[1], graphs[2])
