"""Lands synthetic days in a folder, and runs the daily loop on them."""

from unittest.mock import patch

from clickrank.pipeline.daily import loop
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.training.loop import Trainer
from tests.support.logs import make_log, small

ROWS = 3000


def day_log(day):
    """Every day, the sixty active users move on by twenty."""
    return make_log(ROWS, seed=day, start=1_700_000_000 + 86_400 * day, first_user=20 * day)


def land(folder, day, frame=None, complete=True):
    partition = folder / f"logs/day={day}"
    partition.mkdir(parents=True, exist_ok=True)
    (day_log(day) if frame is None else frame).write_csv(partition / "part-0.csv")
    if complete:
        (partition / "_SUCCESS").touch()


def config_in(folder, **changes):
    settings = {"model__name": "fm", "data__time": "time", "daily__id_days": 2, "train__epochs": 3}
    return small(folder / "logs", folder / "out", **settings | changes)


def run(folder, accept=(), retrain=(), accept_settings=False, **changes):
    verdicts = loop.run_days(config_in(folder, **changes), accept, retrain, accept_settings)
    return {verdict.title: verdict.reasons or verdict.status for verdict in verdicts}


def current(folder):
    releases = Releases(str(folder / "out"))
    return releases.uri(releases.current().folder)


def without_training():
    """Within it, a run ends with the weights that it started from."""

    def skip(trainer, batches, last):
        trainer._at.step, trainer._rows = last, 1
        trainer._sync(True, True)

    return patch.object(Trainer, "_train", skip)
