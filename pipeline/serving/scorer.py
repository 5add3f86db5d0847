"""Scores raw rows with a bundle."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import polars as pl
import pyarrow as pa

from clickrank.pipeline.config.load import checked_uri
from clickrank.pipeline.container import cores
from clickrank.pipeline.encoding import joins
from clickrank.pipeline.encoding.columns import Column, column_of
from clickrank.pipeline.encoding.derive import Derivation
from clickrank.pipeline.encoding.expansion import Expansion
from clickrank.pipeline.errors import UserError, excerpt, suggestion
from clickrank.pipeline.evaluation.calibration import calibrated
from clickrank.pipeline.features.event_stores import EventStore, MemoryStore, open_store
from clickrank.pipeline.features.live import LiveState, Observed, rehearse
from clickrank.pipeline.features.state import STATE, CountedState
from clickrank.pipeline.preprocessing.id_map import SLOT, shared_row_of
from clickrank.pipeline.preprocessing.id_search import own_rows
from clickrank.pipeline.preprocessing.synonyms import with_synonyms
from clickrank.pipeline.serving.bundle import (
    HEAD,
    IDS,
    TABLES,
    Bundle,
    find_bundle,
    map_file,
)
from clickrank.pipeline.serving.inputs import BadRow
from clickrank.pipeline.serving.left_out import never_missing
from clickrank.pipeline.serving.pooling import Pooler
from clickrank.pipeline.serving.replay import with_counted
from clickrank.pipeline.serving.row_encoder import Admit, EncodedRows, RowEncoder
from clickrank.pipeline.serving.skew import Tally
from clickrank.pipeline.serving.stacked import StackedRows, Stacking
from clickrank.pipeline.serving.tables import BundleTables
from clickrank.pipeline.sources import mixed

ERRORS_ONLY = 3
LARGEST_WEIGHT = 1e30


class BestCandidates(NamedTuple):
    """A request's best candidates, best first: their indexes, scores and predictions by label."""

    indexes: np.ndarray
    scores: np.ndarray
    predictions: dict[str, np.ndarray]


class Scorer:
    """A loaded bundle, which scores raw rows. `clickrank.load` gives one.

    It runs the encoder that training ran, and makes the same bags of ids. It pools rows from
    the memory-mapped tables, and leaves the network to ONNX Runtime, so it needs neither torch nor
    Ray. Any number of threads may use it at once.
    """

    def __init__(
        self,
        folder: str,
        bundle: Bundle,
        threads: int | None = None,
        verify: bool = True,
        store: EventStore | None = None,
        files: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`files` are the bundle's, if the caller has mapped and checked them."""
        if files is None:
            files = {n: map_file(folder, bundle, n, verify or n == HEAD) for n in bundle.files}
        self.bundle, self._slots = bundle, files[IDS].view(SLOT)
        self.encoder = with_synonyms(bundle.encoder, bundle.fitted, self._slots)
        side_tables = (table.file for table in self.encoder.expansion.tables)
        mapped = {name: joins.opened(pa.py_buffer(files[name])) for name in side_tables}
        if mapped:
            self.encoder = self.encoder.with_expansion(mapped=mapped, folder=folder)
        known = {*bundle.origin.other_columns, *self.encoder.wanted.names}
        self._stacking = stacking = Stacking(bundle.fitted.fields, self.encoder)
        self._rows = RowEncoder(self.encoder, known, never_missing(bundle, self.encoder), stacking)
        self.state = CountedState.of(bundle.state, files[STATE]) if bundle.state else None
        meaning = bundle.events.meaning if bundle.events else None
        self.live = self.state and LiveState(self.state, store or MemoryStore(), meaning)
        self.events = events = bundle.events and bundle.events.with_expansion(mapped=mapped)
        self._events = RowEncoder(events, known, never_missing(bundle, events)) if events else None
        self.tables = BundleTables(files[TABLES], bundle.layout)
        self._pooler = Pooler(bundle.fitted, bundle.layout, self._slots, self.tables, stacking)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or cores()
        options.log_severity_level = ERRORS_ONLY
        options.add_session_config_entry("session.force_spinning_stop", "1")
        head = files[HEAD].tobytes()
        self._head = onnxruntime.InferenceSession(head, options, ["CPUExecutionProvider"])
        self._inputs = [given.name for given in self._head.get_inputs()]

    @classmethod
    def load(
        cls, uri: str, threads: int | None = None, verify: bool = True, state: str | None = None
    ) -> "Scorer":
        return cls(*find_bundle(checked_uri(uri)), threads, verify, open_store(state))

    @property
    def columns(self) -> list[str]:
        """The columns that `rank` needs, in the context or in each candidate."""
        return self.encoder.candidate_inputs

    @property
    def labels(self) -> list[str]:
        """The labels that the model predicts, the main one first."""
        return list(self.bundle.layout.labels)

    def predict(self, rows: Any) -> np.ndarray:
        """The main label's prediction for each row of a pandas, Polars or Arrow table or dicts.

        With `data.explode`, a request's row gives a prediction for each of its candidates.
        """
        return self.predict_labels(rows)[self.bundle.layout.labels[0]]

    def predict_labels(
        self, rows: Any, admit: Admit | None = None, tally: Tally | None = None
    ) -> dict[str, np.ndarray]:
        """Every label's prediction for each row: a probability, or a number's expected value."""
        return self._predictions(self._rows.rows(rows, admit), tally)

    def _predictions(
        self, encoded: EncodedRows | None, tally: Tally | None
    ) -> dict[str, np.ndarray]:
        if encoded is None:
            return {label: np.empty(0) for label in self.labels}
        table, origins, one_request = encoded
        if self.live and isinstance(table, StackedRows):
            table.put(self.live.features(table.table(self.live.query_columns), one_request))
        elif self.live:
            table = with_counted(table, self.live.features(table, one_request))
        predictions = self.predictions(table, tally)
        if (unscored := ~np.isfinite(list(predictions.values())).all(axis=0)).any():
            raise BadRow(int(origins[unscored.argmax()]), "its numbers are too large to score")
        return predictions

    def observe(self, rows: Any, admit: Admit | None = None) -> Observed:
        """Counts logged rows, with their labels, into the counters and histories.

        Rows that are scored in later ticks then see them. If any row is bad, none is counted.
        """
        if self.live is None or self._events is None:
            raise UserError("This model has no counters or histories, so it takes no events.")
        events = self._events.events(rows, admit)
        return self.live.observe(*events) if events and len(events[0]) else Observed(0, 0, 0)

    def rank(
        self,
        context: Mapping[str, Any],
        candidates: Sequence[Mapping[str, Any]],
        k: int | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> list[tuple[int, float]]:
        """(index, score) of the best `k` candidates. Each is scored with the context.

        The score is the sum of the labels' predictions by `weights`, or else by the bundle's
        weights. With neither, it is the main label's prediction.
        """
        best = self.ranked(context, candidates, k, weights)
        return list(zip(best.indexes.tolist(), best.scores.tolist(), strict=True))

    def ranked(
        self,
        context: Mapping[str, Any],
        candidates: Sequence[Mapping[str, Any]],
        k: int | None = None,
        weights: Mapping[str, float] | None = None,
        tally: Tally | None = None,
    ) -> BestCandidates:
        """Does what `rank` does, and also gives the predictions behind the scores."""
        weights = weights or self.bundle.weights or {self.labels[0]: 1.0}
        for name, weight in weights.items():
            if name not in self.labels:
                hint = suggestion(name, self.labels) or f" It has {', '.join(self.labels)}."
                raise UserError(f"weights: the model has no label {excerpt(name)}.{hint}")
            if not math.isfinite(weight) or abs(weight) > LARGEST_WEIGHT:
                raise UserError(f"weights: {name!r} must be within {LARGEST_WEIGHT:g} of 0.")
        found = self._predictions(self._rows.candidates(context, candidates), tally)
        scores = np.sum([weight * found[name] for name, weight in weights.items()], axis=0)
        best = np.argsort(-scores, kind="stable")[:k]
        return BestCandidates(
            best, scores[best], {name: values[best] for name, values in found.items()}
        )

    def embedding(self, feature: str, value: Any) -> np.ndarray:
        """An id's vector. A rare or unseen id gives the one that it shares with others."""
        sparse = {f.name: f for f in self.bundle.fitted.fields.features.sparse if not f.part}
        if feature not in sparse:
            raise UserError(f"{feature!r} is not a feature of ids.{suggestion(feature, sparse)}")
        table = next(f.table for f in self.bundle.layout.fields if f.name == feature)
        if not (dim := self.bundle.layout.tables[table].dim):
            raise UserError(f"In this {self.bundle.origin.model}, {feature!r} has no vectors.")
        one = Column(kind="id", source="id")
        synonyms = self.encoder.synonyms.get(column_of(sparse[feature]).name)
        alone = {
            "columns": [one],
            "extras": [],
            "synonyms": {one.name: synonyms} if synonyms else {},
        }
        frame = mixed.from_values("id", [value]).to_frame()
        encoded, problems = self.encoder.model_copy(update=alone).encode(frame)
        if problems:
            raise UserError(f"{feature}: {problems[0].removeprefix('id: ')}.")
        hashes = encoded[one.name].to_numpy().view(np.uint64)
        return self.tables.rows(table, self.table_rows(table, hashes))[0, :dim]

    def table_rows(self, table: int, hashes: np.ndarray) -> np.ndarray:
        """The row that each hash has in a table: its own, or else a shared one."""
        described = self.bundle.fitted.tables[self.bundle.layout.tables[table].name]
        own = own_rows(hashes, described, self._slots)
        return np.where(
            own >= 0, own, shared_row_of(hashes, np.uint64(described.shared_rows)).astype(np.int32)
        )

    def predictions(
        self, table: pa.Table | StackedRows, tally: Tally | None = None
    ) -> dict[str, np.ndarray]:
        """Each label's predictions, for rows that are already encoded."""
        links, logits = self.bundle.layout.links, self.logits_by_label(table, tally=tally)
        return {name: links[name].predictions(values) for name, values in logits.items()}

    def logits_by_label(
        self, table: pa.Table | StackedRows, as_logged: bool = False, tally: Tally | None = None
    ) -> dict[str, np.ndarray]:
        """Calibrated logits, at the first position or, with `as_logged`, at the rows' own."""
        if not as_logged and isinstance(table, pa.Table) and "position" in table.schema.names:
            table = table.drop_columns("position")
        links, calibrations = self.bundle.layout.links, self.bundle.calibrations
        # The ONNX graph has its outputs in the order of the layout's labels.
        found = [np.empty((len(links), 0), np.float32)]
        for rows in self._stacking.slices(table):
            for given in self._pooler.batches(rows, tally):
                found.append(np.array(self._head.run(None, {n: given[n] for n in self._inputs})))
        raw = np.concatenate(found, axis=1)
        return calibrated(links, calibrations, dict(zip(links, raw, strict=True)))

    def warm_up(self) -> None:
        """Proves that the bundle scores, and runs each loop once so that it gets compiled.

        The proof is on rows that are missing everything, and that skip the joins and expressions.
        Any other value could be one that some column's parser or some expression refuses.
        """
        encoder = self.encoder
        bare = encoder.model_copy(update={"derivation": Derivation(), "expansion": Expansion()})
        nulls = pl.DataFrame(schema=dict.fromkeys(bare.sources, pl.String)).clear(2)
        table = bare.encode(nulls)[0]
        if self.state:
            table = with_counted(table, rehearse(self.state).slice(0, len(table)))
        if not np.isfinite(list(self.predictions(table).values())).all():
            raise UserError("The model's scores are not finite.")
        for nulls_by_name in map(dict.fromkeys, (encoder.wanted.names, self.columns)):
            with suppress(UserError):
                self._rows.rows([nulls_by_name], None)
            with suppress(UserError):
                self._rows.candidates(nulls_by_name, [{}, {}])
