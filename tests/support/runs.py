"""Running commands as a user would, and reading what a run stored."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from clickrank.pipeline import storage
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.config.load import to_yaml
from clickrank.pipeline.evaluation import scores

CLICKRANK = [sys.executable, "-m", "clickrank"]


def torchrun(ranks):
    """With a static meeting place on loopback."""
    from tests.support.services import free_port

    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]


def cli(*arguments, status=0, env=None, cwd=None, command=CLICKRANK):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done


def refusal(*arguments, **options):
    """The one message of a command that must end with status 2."""
    errors = cli(*arguments, status=2, **options).stderr
    assert "Traceback" not in errors
    assert errors.count("clickrank: ") == 1
    return errors[errors.index("clickrank: ") :]


def saved(config, folder):
    path = Path(folder, "run.yaml")
    path.write_text(to_yaml(config))
    return path


def metrics_of(output):
    return json.loads(storage.read(storage.join(str(output), "metrics.json")).to_pybytes())


def tensors_of(output):
    stored = Checkpoints(str(output))
    latest = stored.latest()
    return {
        key: stored.read_rows(latest, key, 0, tensor.shape[0])
        for key, tensor in latest.tensors.items()
    }


def assert_same_tensors(first, second, tolerance=0.0):
    first, second = tensors_of(first), tensors_of(second)
    assert first.keys() == second.keys()
    for key, values in first.items():
        margin = tolerance * max(np.abs(values).max(), 1e-3)
        np.testing.assert_allclose(second[key], values, rtol=0, atol=margin, err_msg=key)


def scored_rows(output, split="test", label=None):
    """Calibrated logits, labels and weights."""
    index = scores.load_index(str(output))
    tables = scores.read(str(output), index.splits[split].files)
    parts = (index.rows(table, label or index.labels[0]) for table in tables)
    logits, _, labels, weights = map(np.concatenate, zip(*parts, strict=True))
    return logits, labels, weights


def put(folder, files):
    for name, content in files.items():
        storage.write(storage.join(str(folder), name), [content])


def contents(folder):
    """Every file under a folder in any store, by its path there."""
    return {
        entry.uri[len(str(folder)) + 1 :]: storage.read(entry.uri).to_pybytes()
        for entry in storage.list_files(str(folder))
    }
