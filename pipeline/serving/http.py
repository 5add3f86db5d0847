"""Builds the HTTP service, which scores and ranks rows and reports its health and metrics."""

import time
from hmac import compare_digest
from typing import Annotated, Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import HTTPException, RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.event_stores import StoreDown
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.inputs import BadRow
from clickrank.pipeline.serving.scorer import Scorer

ROUTES = {"/predict", "/rank", "/events", "/health", "/ready", "/metrics", "/openapi.json"}
TOKEN = "CLICKRANK_EVENTS_TOKEN"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

Row = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PredictRequest(Body):
    rows: list[Row]


class EventsRequest(Body):
    rows: list[Row]
    """Rows as they are logged, with their labels."""


class EventCounts(BaseModel):
    counted: int
    repeated: int
    too_old: int


class Probabilities(BaseModel):
    """With several labels, there is also a list named `predicted_<label>` for each. With counters
    or histories, `state` is `live`, or `bundle` if the live events could not be read."""

    model_config = ConfigDict(extra="allow")
    probabilities: list[float]
    version: str


class RankRequest(Body):
    context: Row = {}
    """Features that all candidates share."""
    candidates: list[Row]
    k: Annotated[int, Field(ge=1, strict=True)] | None = None
    weights: dict[str, Annotated[float, Field(strict=True)]] | None = None
    """Each label's weight in the score. The default is the bundle's, or the main label alone."""


class Ranked(BaseModel):
    """With several labels, there is also `predicted_<label>` for each. With several labels or any
    weights, `score` is what the ranking is sorted by."""

    model_config = ConfigDict(extra="allow")
    index: int
    probability: float


class Ranking(BaseModel):
    """With counters or histories there is also `state`, as for `/predict`."""

    model_config = ConfigDict(extra="allow")
    ranking: list[Ranked]
    version: str


class Readiness(BaseModel):
    """With counters or histories there is also `state`, as the latest request found it."""

    model_config = ConfigDict(extra="allow")
    version: str
    model: str
    columns: list[str]
    labels: list[str]
    newer_bundle_refused: bool


class Problem(BaseModel):
    detail: str


class _Measures:
    """The Prometheus metrics of one app, in a registry of their own so that apps do not collide."""

    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        names: dict[str, Any] = {"namespace": "clickrank", "registry": registry}
        self.requests = prometheus.Counter("requests", "Answered", ["path", "status"], **names)
        self.seconds = prometheus.Histogram(
            "request_seconds", "Time to answer", ["path"], buckets=SECONDS, **names
        )
        self.rows = prometheus.Counter("rows", "Rows scored", **names)
        self.events = prometheus.Counter("events", "Rows sent to /events", ["result"], **names)
        self.state_up = prometheus.Gauge("state_up", "Whether live events can be read", **names)
        self.swaps = prometheus.Counter("bundle_swaps", "New bundles", ["result"], **names)
        self.bundle = prometheus.Info("bundle", "The bundle being served", **names)


class _Guard:
    """ASGI middleware that counts and times each request, and limits the size of its body.

    It counts the bytes as they arrive, so a body that is too large is never held in memory whole,
    whatever length its headers declare. It also guards `/events`, before any of the body is read.
    """

    def __init__(
        self,
        app: ASGIApp,
        measures: _Measures,
        max_body_bytes: int,
        token: str | None,
        public: bool,
    ) -> None:
        self._app, self._measures, self._limit = app, measures, max_body_bytes
        self._token, self._public = token, public

    def _refusal(self, scope: Scope) -> Response | None:
        """Whoever can send events can move every score, so off loopback that takes the token."""
        if self._token:
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() == b"bearer" and compare_digest(given, self._token.encode()):
                return None
            detail = "/events needs the header `Authorization: Bearer TOKEN`."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        detail = f"Off loopback, /events needs a token. Start the server with {TOKEN} set."
        return JSONResponse({"detail": detail}, 403) if self._public else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"] if scope["path"] in ROUTES else "other"
        started, received = time.perf_counter(), 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limit:
                raise HTTPException(413, f"The body is over the limit of {self._limit:,} bytes.")
            return message

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._measures.requests.labels(path, message["status"]).inc()
                self._measures.seconds.labels(path).observe(time.perf_counter() - started)
            await send(message)

        refusal = self._refusal(scope) if path == "/events" else None
        await (refusal or self._app)(scope, limited, counted)


def create_app(
    follower: Follower,
    max_rows: int,
    max_body_bytes: int,
    token: str | None = None,
    public: bool = False,
) -> FastAPI:
    """With a `token`, `/events` asks for it. A `public` server with none takes no events."""
    # There is no /docs page, because it would load scripts from another site.
    app = FastAPI(title="clickrank", docs_url=None, redoc_url=None)
    measures = _Measures()
    app.add_middleware(
        _Guard, measures=measures, max_body_bytes=max_body_bytes, token=token, public=public
    )
    measures.state_up.set_function(lambda: follower.store.problem is None)
    follower.on_swap = lambda ok: measures.swaps.labels("served" if ok else "refused").inc()
    problems: dict[int | str, Any] = {status: {"model": Problem} for status in (400, 413, 422)}

    def admit(rows: int) -> None:
        if rows > max_rows:
            raise HTTPException(413, f"{rows:,} rows are over the limit of {max_rows:,}.")

    def state(scorer: Scorer) -> dict[str, str]:
        return {"state": "bundle" if follower.store.problem else "live"} if scorer.live else {}

    @app.post("/predict", responses=problems)
    def predict(request: PredictRequest) -> Probabilities:
        """Each raw row's probability of the main label, and its other predictions."""
        admit(len(request.rows))
        scorer = follower.scorer
        found = {name: p.tolist() for name, p in scorer.predict_labels(request.rows, admit).items()}
        named = {output: found[label] for output, label in scorer.bundle.named_outputs.items()}
        main, version = found[scorer.labels[0]], scorer.bundle.version
        measures.rows.inc(len(main))
        return Probabilities(probabilities=main, version=version, **named, **state(scorer))

    @app.post("/rank", responses=problems)
    def rank(request: RankRequest) -> Ranking:
        """The best `k` candidates for one context, best first."""
        admit(len(request.candidates))
        # The context is copied into every row, so a small body could stand for a huge one.
        if len(str(request.context)) * len(request.candidates) > 16 * max_body_bytes:
            raise HTTPException(413, "The context is too large for this many candidates.")
        scorer = follower.scorer
        best = scorer.ranked(request.context, request.candidates, request.k, request.weights)
        measures.rows.inc(len(request.candidates))
        outputs = scorer.bundle.outputs
        columns = {"index": best.indexes} | {o: best.predictions[n] for o, n in outputs.items()}
        if len(outputs) > 1 or request.weights or scorer.bundle.weights:
            columns["score"] = best.scores
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        ranking = [Ranked(**dict(zip(columns, row, strict=True))) for row in rows]
        return Ranking(ranking=ranking, version=scorer.bundle.version, **state(scorer))

    @app.post("/events", responses=problems | {s: {"model": Problem} for s in (401, 403, 503)})
    def events(request: EventsRequest) -> EventCounts:
        """Counts logged rows into the counters and histories: all of them or, on an error, none."""
        admit(len(request.rows))
        try:
            counts = follower.scorer.observe(request.rows, admit)._asdict()
        except StoreDown as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        for result, rows in counts.items():
            measures.events.labels(result).inc(rows)
        return EventCounts(**counts)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Readiness:
        """A bundle is loaded and has scored. The port opens only once that is so."""
        scorer = follower.scorer
        return Readiness(
            version=scorer.bundle.version,
            model=scorer.bundle.origin.model,
            columns=scorer.columns,
            labels=scorer.labels,
            newer_bundle_refused=follower.problem is not None,
            **state(scorer),
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """In Prometheus's text format."""
        measures.bundle.info({"version": follower.scorer.bundle.version})
        text = prometheus.generate_latest(measures.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    app.add_exception_handler(UserError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    detail = str(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    elif isinstance(error, BadRow) and request.url.path == "/rank":
        detail = detail.replace("Row", "With the context, candidate", 1)
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, 422)
