"""Runs that are judged only by their accuracy. Nothing is timed, so each takes one of the cores."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import yaml

from benchmarks import workload
from benchmarks.measure import CLICKRANK, run
from clickrank.pipeline import storage
from clickrank.pipeline.container import cores

SEEDS = 3
SPLITS = ("train", "valid", "test")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
POOL = ThreadPoolExecutor(cores())


def files_in(folder):
    """The `data` keys for a folder that has a CSV file for each split."""
    return {split: str(Path(folder, f"{split}.csv")) for split in SPLITS}


def fresh_config(settings, output):
    """Writes a config beside its output, which it empties."""
    shutil.rmtree(output, ignore_errors=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(settings | {"output": str(output)}))
    return path


@cache
def _started(settings, *overrides):
    """Several tables have some runs in common, and each of those is made once."""

    def from_the_raw_log():
        output = workload.WORK / "seeds" / storage.digest(settings, overrides)
        path = fresh_config(yaml.safe_load(settings), output)
        run(*CLICKRANK, "run", path, *overrides, env=ONE_THREAD)
        return path

    return POOL.submit(from_the_raw_log)


class Runs:
    """A `clickrank run` for each seed. They are queued at once, so make all of a table's first."""

    def __init__(self, settings, *overrides, seeds=range(SEEDS)):
        text = yaml.safe_dump(settings)
        self._runs = [_started(text, *overrides, f"train.seed={seed}") for seed in seeds]

    @property
    def configs(self):
        return [started.result() for started in self._runs]

    def values(self, *keys):
        """Each run's entry of `metrics.json` under these keys."""
        found = list(map(workload.metrics, self.configs))
        for key in keys:
            found = [own[key] for own in found]
        return found

    def mean(self, *keys):
        return f"{np.mean(self.values(*keys)):.4f}"

    def mean_and_range(self, *keys):
        values = self.values(*keys)
        return f"{self.mean(*keys)} ({min(values):.4f} to {max(values):.4f})"
