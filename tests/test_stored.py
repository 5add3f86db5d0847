"""What a released version stored still opens, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import clickrank
from clickrank.jobs import inspect


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("stored/*")), ids=lambda path: path.name
)
def test_a_stored_run_and_bundle_give_their_scores_and_train_on(
    stored, tmp_path, monkeypatch, capsys
):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    rows, expected = pl.read_csv("log.csv"), json.loads(Path("expected.json").read_text())
    inspect.main("out", None, [])
    clickrank.export("run.yaml", "again")
    for bundle in ("bundle", "again"):
        np.testing.assert_allclose(clickrank.load(bundle).predict(rows[:20]), expected, atol=1e-6)
    assert clickrank.run("run.yaml", {"train.epochs": 3})["train"]["steps"] == 9
    assert "Continuing from step 6" in capsys.readouterr().err
