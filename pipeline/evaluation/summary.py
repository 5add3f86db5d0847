"""Turns a run's scores into its calibration, `metrics.json` and report."""

import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from clickrank.pipeline import storage
from clickrank.pipeline.checkpoints.index import Checkpoint, Checkpoints
from clickrank.pipeline.config.metrics import LOSS
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.breakdown import break_down, choose_slices, group_metrics
from clickrank.pipeline.evaluation.calibration import (
    Calibration,
    fit_calibration,
    fit_level,
)
from clickrank.pipeline.evaluation.cautions import cautions
from clickrank.pipeline.evaluation.report import write_report
from clickrank.pipeline.evaluation.totals import joint_loss, totals_for
from clickrank.pipeline.preprocessing.side_tables import unmatched_shares

if TYPE_CHECKING:
    from clickrank.pipeline.job import Job


def metrics_uri(output: str) -> str:
    return storage.join(output, "metrics.json")


def summarize(
    job: "Job", best: Checkpoint, files: dict[str, list[str]], scoring_seconds: float
) -> dict[str, Any]:
    """Stores the calibration, metrics and report. `files` names each split's score files."""
    config, train, links = job.config, job.splits.train, best.trained.layout.links

    def tables(split: str) -> Iterator[pa.Table]:
        return scores.read(config.output, files[split])

    def described(split: str) -> scores.ScoredSplit:
        names, written = config.evaluation.slices, config.data.file_format
        slices = {name: choose_slices(tables(split), name, written) for name in names}
        return scores.ScoredSplit(
            files=files[split], rows=getattr(job.splits, split).rows, slices=slices
        )

    index = scores.ScoreIndex(
        checkpoint=best.name,
        calibrations={label: Calibration() for label in links},
        links=links,
        splits={split: described(split) for split in ("valid", "test")},
    )
    if config.evaluation.calibrate:
        index.calibrations = _calibrations(
            job, index, tables("whole_day" if job.whole_day else "valid")
        )
    results = {
        split: {
            label: break_down(
                tables(split),
                scored.rows,
                partial(index.rows, label=label),
                link,
                scored.slices,
                group_metrics(config, link.kind),
            )
            for label, link in links.items()
        }
        for split, scored in index.splits.items()
    }
    figures = {s: {label: r.metrics for label, r in found.items()} for s, found in results.items()}
    shown = "test" if job.splits.test.rows else "valid"
    trained = Checkpoints(config.output).latest().trained
    at = trained.progress
    metrics: dict[str, Any] = {
        "model": config.model.name,
        "train": {
            "rows": train.rows + train.sampled_out,
            "rows_per_second": at.timed_rows / at.timed_seconds if at.timed_rows else 0,
            "data_wait": at.waited_seconds / at.timed_seconds if at.timed_rows else 0,
            "kept_rows": train.rows,
            "steps": at.step,
            "best_step": best.trained.progress.step,
            "kernels": trained.kernels,
        },
        **{split: _by_label(found) for split, found in figures.items()},
        "calibration": _by_label(
            {label: c.model_dump() for label, c in index.calibrations.items()}
        ),
        "seconds": {"preprocessing": job.seconds, **at.seconds, "scoring": scoring_seconds},
        "warnings": list(
            cautions(
                config.data, job.fitted.fields, shown, getattr(job.splits, shown), figures[shown]
            )
        ),
    }
    if shares := unmatched_shares(job.manifest.encoder, job.manifest.files):
        metrics["unmatched"] = {
            config.data.join[at].table[0]: share for at, share in shares.items()
        }
    for split in figures if len(links) > 1 else ():
        weights = [label.weight for label in config.data.all_labels]
        metrics[split][LOSS] = joint_loss(figures[split], links, weights)
    if job.lease:
        job.lease.check()
    scores.save_index(config.output, index, has_lease=job.lease is not None)
    write_report(job, trained, metrics, {s: r for s, r in results.items() if index.splits[s].rows})
    storage.write(metrics_uri(config.output), [json.dumps(metrics, indent=2).encode(), b"\n"])
    return metrics


def _calibrations(
    job: "Job", raw: scores.ScoreIndex, tables: Iterator[pa.Table]
) -> dict[str, Calibration]:
    """A daily model gets only a level. A slope would have to be fitted on the rows that its gate
    judges, and would there make a model of spoilt labels look as good as the live one."""
    totals = {label: totals_for(link) for label, link in raw.links.items()}
    for table in tables:
        for label, total in totals.items():
            rows = raw.rows(table, label)
            total.add(rows.take(rows.known))
    fit, split = (
        (fit_level, job.whole_day) if job.whole_day else (fit_calibration, job.splits.valid)
    )
    main, *_ = labels = job.config.data.all_labels
    draws = {main.out_of: split.impressions} if main.out_of else {}
    return {x.name: fit(totals[x.name], draws.get(x.out_of or "")) for x in labels}


def _by_label(figures: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The main label's figures, with those of every label under `labels`."""
    return next(iter(figures.values())) | {"labels": figures}
