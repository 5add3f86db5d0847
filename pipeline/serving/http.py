"""Builds the HTTP service, which scores and ranks rows and reports its health and metrics."""

from functools import partial
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from clickrank.pipeline.serving import messages
from clickrank.pipeline.serving.admission import (
    Admission,
    AdmissionMiddleware,
    Limits,
    Refused,
    is_heavy,
    response_to,
)
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.monitoring import Monitor


def _documented(takes: type[messages.Body], gives: type, *statuses: int) -> dict[str, Any]:
    """A route's schema. FastAPI must not parse the body itself, since that is a worker's job."""
    body = {
        "required": True,
        "content": {"application/json": {"schema": takes.model_json_schema()}},
    }
    problems = dict.fromkeys((400, 408, 413, 415, 422, 503, *statuses), messages.Problem)
    responses = {status: {"model": model} for status, model in problems.items()}
    return {"response_model": gives, "responses": responses, "openapi_extra": {"requestBody": body}}


def create_app(
    follower: Follower,
    max_rows: int,
    max_body_bytes: int,
    token: str | None = None,
    public: bool = False,
    limits: Limits | None = None,
) -> FastAPI:
    """With a `token`, `/events` asks for it. A `public` server with none takes no events."""
    limits = (limits or Limits())._replace(rows=max_rows, body_bytes=max_body_bytes)
    # There is no /docs page, because it would load scripts from another site.
    app = FastAPI(title="clickrank", docs_url=None, redoc_url=None)
    admission = Admission(limits, follower.capacity)
    monitor = Monitor(follower, admission)
    app.add_middleware(
        AdmissionMiddleware,
        admission=admission,
        on_reply=monitor.replied,
        token=token,
        public=public,
    )

    async def answered(request: Request) -> Response:
        scope = request.scope
        work = partial(follower.answer, scope["path"], scope["body"], max_rows, max_body_bytes)
        heavy = is_heavy(scope["body"], max_body_bytes)
        answer = await admission.in_turn(work, lambda: scope["exchange"].is_wanted, heavy)
        if answer.version:
            follower.store_problem = answer.store_problem
        monitor.answered(answer)
        return response_to(answer)

    @app.post("/predict", **_documented(messages.PredictRequest, messages.Probabilities))
    async def predict(request: Request) -> Response:
        """Each raw row's probability of the main label, and its other predictions."""
        return await answered(request)

    @app.post("/rank", **_documented(messages.RankRequest, messages.Ranking))
    async def rank(request: Request) -> Response:
        """The best `k` candidates for one context, best first."""
        return await answered(request)

    @app.post("/events", **_documented(messages.EventsRequest, messages.EventCounts, 401, 403))
    async def events(request: Request) -> Response:
        """Counts logged rows into the counters and histories: all of them or, on an error, none."""
        return await answered(request)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.get("/ready", responses={503: {"model": messages.Problem}})
    async def ready() -> messages.Readiness:
        """A bundle is loaded and has scored. The port opens only once that is so."""
        if (workers := follower.processes) and not any(workers):
            raise Refused(503, "No worker is running.")
        bundle, state = follower.bundle, "bundle" if follower.store_problem else "live"
        return messages.Readiness(
            version=bundle.version,
            model=bundle.origin.model,
            columns=bundle.encoder.candidate_inputs,
            labels=bundle.layout.labels,
            newer_bundle_refused=follower.problem is not None,
            **({"state": state} if bundle.state else {}),
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        text = prometheus.generate_latest(monitor.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app
