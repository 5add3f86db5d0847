"""Answers one request, from the bytes of its body to the bytes of its reply.

This is all of a request's real work, parsing included, so that it can run in a worker.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import to_json

from clickrank.pipeline.encoding.shared import TooLarge
from clickrank.pipeline.errors import UserError, excerpt
from clickrank.pipeline.features.event_stores import StoreDown
from clickrank.pipeline.serving.inputs import BadRow
from clickrank.pipeline.serving.messages import Body, EventsRequest, PredictRequest, RankRequest
from clickrank.pipeline.serving.skew import ScoreCounts, Tally

if TYPE_CHECKING:
    from clickrank.pipeline.serving.scorer import Scorer

BYTES_A_CONTAINER = 16
"""A body may have a list or an object for each so many bytes of the limit on its size. An empty one
takes two bytes in JSON and about a hundred in Python."""

Parsed = TypeVar("Parsed", bound=Body)


@dataclass
class Answer:
    """The reply to a request, with what the metrics need to know of it."""

    status: int = 200
    body: bytes = b""
    version: str = ""
    tally: np.ndarray | None = None
    """The `counts` of a `Tally` of the rows that were scored."""
    scores: dict[str, ScoreCounts] = field(default_factory=dict)
    events: dict[str, int] = field(default_factory=dict)
    store_problem: str | None = None


def refusal(status: int, detail: str) -> Answer:
    return Answer(status, to_json({"detail": detail.encode(errors="replace").decode()}))


class _Unparsable(UserError):
    """A body that is not even text, or that is nested too deeply."""


def answer(scorer: "Scorer", path: str, body: bytes, max_rows: int, max_bytes: int) -> Answer:
    call = _Call(scorer, body, max_rows, max_bytes)
    routes: dict[str, Callable[[], dict[str, Any]]]
    routes = {"/predict": call.predict, "/rank": call.rank, "/events": call.events}
    try:
        found = call.answer
        found.body = to_json(routes[path]())
    except StoreDown as error:
        found = refusal(503, str(error))
    except UserError as error:
        detail = str(error)
        if isinstance(error, BadRow) and path == "/rank":
            detail = detail.replace("Row", "With the context, candidate", 1)
        found = refusal({TooLarge: 413, _Unparsable: 400}.get(type(error), 422), detail)
    found.version = scorer.bundle.version
    found.store_problem = scorer.live.store.problem if scorer.live else None
    return found


class _Call:
    """Each route gives the fields of its reply in `messages`, and notes its counts in `answer`."""

    def __init__(self, scorer: "Scorer", body: bytes, max_rows: int, max_bytes: int) -> None:
        self._scorer, self._body, self._max_rows = scorer, body, max_rows
        self._most_containers = max(max_bytes // BYTES_A_CONTAINER, 100 * max_rows)
        self._tally = Tally(scorer.bundle.fitted)
        self.answer = Answer(version=scorer.bundle.version)

    def _admit(self, rows: int) -> None:
        if rows > self._max_rows:
            raise TooLarge(f"{rows:,} rows are over the limit of {self._max_rows:,}.")

    def _parsed(self, kind: type[Parsed], rows: str) -> Parsed:
        body, most = self._body, self._most_containers
        if len(body) > most and body.count(b"[") + body.count(b"{") > most:
            raise TooLarge(f"The body has over {most:,} lists and objects.")
        try:
            sent = json.loads(body)
        except json.JSONDecodeError as error:
            raise UserError(f"body.{error.pos}: JSON decode error") from None
        except (ValueError, RecursionError):
            raise _Unparsable("There was an error parsing the body") from None
        if isinstance(sent, dict):
            # Validation copies every row, and lists every mistake, so the sizes are checked first.
            self._admit(len(sent[rows]) if isinstance(sent.get(rows), list) else 0)
            if extra := next((key for key in sent if key not in kind.model_fields), None):
                raise UserError(f"body: {excerpt(extra)} is not one of {list(kind.model_fields)}")
            self._admit(len(sent["weights"]) if isinstance(sent.get("weights"), dict) else 0)
        try:
            return kind.model_validate(sent)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(["body", *(str(key)[:80] for key in first["loc"])])
            raise UserError(f"{place}: {first['msg']}") from None

    def _scored(self, predictions: dict[str, np.ndarray]) -> dict[str, str]:
        """Notes what was scored, and gives the fields that every reply with scores has."""
        links, live = self._scorer.bundle.layout.links, self._scorer.live
        self.answer.tally = self._tally.counts
        self.answer.scores = {n: ScoreCounts.of(links[n], p) for n, p in predictions.items()}
        state = {"state": "bundle" if live.store.problem else "live"} if live else {}
        return {"version": self.answer.version, **state}

    def predict(self) -> dict[str, Any]:
        scorer, request = self._scorer, self._parsed(PredictRequest, "rows")
        found = scorer.predict_labels(request.rows, self._admit, self._tally)
        outputs = {"probabilities": scorer.labels[0], **scorer.bundle.named_outputs}
        return {name: found[label].tolist() for name, label in outputs.items()} | self._scored(
            found
        )

    def rank(self) -> dict[str, Any]:
        scorer, request = self._scorer, self._parsed(RankRequest, "candidates")
        every = scorer.ranked(
            request.context, request.candidates, None, request.weights, self._tally
        )
        outputs = scorer.bundle.outputs
        columns = {"index": every.indexes} | {o: every.predictions[n] for o, n in outputs.items()}
        if len(outputs) > 1 or request.weights or scorer.bundle.weights:
            columns["score"] = every.scores
        rows = zip(*(column[: request.k].tolist() for column in columns.values()), strict=True)
        ranking = [dict(zip(columns, row, strict=True)) for row in rows]
        return {"ranking": ranking} | self._scored(every.predictions)

    def events(self) -> dict[str, Any]:
        request = self._parsed(EventsRequest, "rows")
        self.answer.events = self._scorer.observe(request.rows, self._admit)._asdict()
        return self.answer.events
