"""Measures each feature's importance to a bundle, on a sample of a labelled log."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.features import DenseFeature, SparseFeature
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.config.metrics import Metric
from clickrank.pipeline.encoding.columns import Column, column_of, columns_of_labels, weights_name
from clickrank.pipeline.encoding.usable import usable_rows
from clickrank.pipeline.errors import UserError, suggestion
from clickrank.pipeline.evaluation.totals import ScoredRows, totals_for
from clickrank.pipeline.preprocessing.split import side_by_side
from clickrank.pipeline.preprocessing.targets import LabelTotals, Targets
from clickrank.pipeline.serving import replay
from clickrank.pipeline.serving.scorer import Scorer
from clickrank.pipeline.sources import RawFile
from clickrank.pipeline.sources.sample import sample

PERMUTATIONS = 3
MEASURES = {"binary": (Metric("logloss"), Metric("auc")), "number": (Metric("rmse"), Metric("r2"))}


class Importance(NamedTuple):
    feature: str
    loss_rise: float | None
    """Of logloss or, for a number, RMSE."""
    skill_fall: float | None
    """Of AUC or, for a number, R²."""


class LabelledSample:
    """Rows of a log, read as training reads them: with the labels, the position and `data.where`.

    `only` names one label, so that the log need not have the others.
    """

    def __init__(
        self,
        scorer: Scorer,
        files: list[RawFile],
        written: FileFormat,
        rows: int,
        only: str | None = None,
    ) -> None:
        self.scorer, self._fields = scorer, scorer.bundle.fitted.fields
        origin = scorer.bundle.origin
        if only is not None and only not in scorer.labels:
            hint = suggestion(only, scorer.labels)
            raise UserError(f"--label: the model has no label {only!r}.{hint}")
        self.labels = [only] if only else scorer.labels
        read: list[Label] = []
        for label in reversed(origin.labels):  # a label also needs those that it is given
            if label.name in self.labels or any(label.name == other.given for other in read):
                read.insert(0, label)
        optional = {"optional": len(origin.labels) > 1}
        columns = [column.model_copy(update=optional) for column in columns_of_labels(read)]
        columns += [Column(kind="position", source=origin.position)] if origin.position else []
        derivation = scorer.encoder.derivation.model_copy(update={"as_sent": False})
        encoder = scorer.encoder.model_copy(
            update={
                "written": written,
                "columns": scorer.encoder.columns + columns,
                "derivation": derivation,
            }
        ).filtering(origin.where)
        self.context, self.frames, tables = encoder.context(), [], []
        for frame, hints in sample(files, written, encoder.wanted, rows):
            for run, table in encoder.encode_logged(frame, context := encoder.context(hints)):
                tables.append(usable_rows(table, run.from_any(context.problems)))
                sources = scorer.encoder.sources
                self.frames.append(
                    encoder.for_candidates.derivation.apply(
                        run.frame, sources, encoder.context(hints)
                    )
                )
        if not sum(map(len, tables)):
            reason = min(context.problems.values(), default="data.where excludes them all")
            raise UserError(f"{files[0].uri} has no rows that can be read: {reason}.")
        self.table = pa.concat_tables(tables, promote_options="default").combine_chunks()
        if len(self.table) > rows:  # each sampled request has given several
            drawn = np.random.default_rng(0).permutation(len(self.table))[:rows]
            self.table = self.table.take(np.sort(drawn))
        if scorer.state and scorer.events:
            self.table = replay.sampled(
                scorer.state, scorer.encoder, scorer.events, files, written, self.table
            )
        targets = Targets(labels=read, weighted=False)
        totals = list(map(LabelTotals.from_sums, targets.totals(self.table)))
        self._targets = targets.with_totals(totals).read(self.table)

    def measures(self, label: str) -> tuple[Metric, Metric]:
        return MEASURES[self.scorer.bundle.layout.links[label].kind]

    def importances(self) -> dict[str, list[Importance]]:
        """By label, how much worse the model gets when a feature is shuffled among the rows."""
        draw, base = np.random.default_rng(0), self._figures(self.table)
        features: dict[Column | str, list[SparseFeature | DenseFeature]] = {}
        for feature in self._fields.all_features:
            # A counter's numbers are shuffled together, since each can stand in for the others.
            group = self._fields.counted.get(feature.name) or column_of(feature)
            features.setdefault(group, []).append(feature)
        found: dict[str, list[Importance]] = {label: [] for label in self.labels}
        for group, members in features.items():
            columns = set(map(column_of, members))
            title = (
                f"counter {group}" if isinstance(group, str) else ", ".join(f.name for f in members)
            )
            trials = [self._figures(self._shuffled(columns, draw)) for _ in range(PERMUTATIONS)]
            for label, listed in found.items():
                harms = [
                    _harm(metric, base[label], [trial[label] for trial in trials])
                    for metric in self.measures(label)
                ]
                listed.append(Importance(title, *harms))
        return {k: sorted(v, key=lambda i: -(i.loss_rise or 0)) for k, v in found.items()}

    def _shuffled(self, columns: set[Column], draw: np.random.Generator) -> pa.Table:
        names = [c.name for c in columns] + [weights_name(c) for c in columns if c.weighted]
        return side_by_side(
            self.table, self.table.select(names).take(draw.permutation(len(self.table)))
        )

    def _figures(self, table: pa.Table) -> dict[str, dict[str, Any]]:
        logits = as_logged = self.scorer.logits_by_label(table)
        if self.scorer.bundle.origin.position:
            as_logged = self.scorer.logits_by_label(table, as_logged=True)
        figures = {}
        for label in self.labels:
            rows = ScoredRows(logits[label], as_logged[label], *self._targets[label])
            totals = totals_for(self.scorer.bundle.layout.links[label])
            totals.add(rows.take(rows.known))
            figures[label] = totals.metrics()
        return figures


def _harm(metric: Metric, base: dict[str, Any], trials: list[dict[str, Any]]) -> float | None:
    if base[metric.name] is None:
        return None
    costs = [metric.cost(trial[metric.name]) for trial in trials]
    return float(np.mean(costs)) - metric.cost(base[metric.name])
