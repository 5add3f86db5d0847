"""A server's Prometheus metrics: its traffic, its load, and how far it has moved from training."""

import os
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from clickrank.pipeline.features.event_stores import MemoryStore
from clickrank.pipeline.serving.admission import SCORING, Admission
from clickrank.pipeline.serving.answers import Answer
from clickrank.pipeline.serving.bundle import Bundle
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.skew import ScoreCounts, Tally

ROUTES = {*SCORING, "/health", "/ready", "/metrics", "/openapi.json"}
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
HALF_LIFE_SECONDS = 300
"""Of a row's weight in the served shares, so that a change shows however long a server has run."""


class _Served:
    """What one bundle has been sent lately. Another bundle has other features, and starts anew."""

    def __init__(self, bundle: Bundle) -> None:
        self.version, self.tally, self._at = bundle.version, Tally(bundle.fitted), time.monotonic()
        self.sums = dict.fromkeys(bundle.layout.labels, 0.0)

    def add(self, answer: Answer) -> None:
        now = time.monotonic()
        kept, self._at = 0.5 ** ((now - self._at) / HALF_LIFE_SECONDS), now
        self.tally.counts[:] = kept * self.tally.counts + answer.tally
        self.sums = {n: kept * total + answer.scores[n].total for n, total in self.sums.items()}


class Monitor(Collector):
    """The metrics of one server, in a registry of their own so that servers do not collide.

    Workers keep none. Each answer brings its own counts, so these cover all of them.
    """

    def __init__(self, follower: Follower, admission: Admission) -> None:
        self._follower, self._admission = follower, admission
        self.registry = prometheus.CollectorRegistry()
        names: dict[str, Any] = {"namespace": "clickrank", "registry": self.registry}
        self._requests = prometheus.Counter("requests", "Answered", ["path", "status"], **names)
        self._seconds = prometheus.Histogram(
            "request_seconds", "Time to answer", ["path"], buckets=SECONDS, **names
        )
        self._rows = prometheus.Counter("rows", "Rows scored", **names)
        self._events = prometheus.Counter("events", "Rows sent to /events", ["result"], **names)
        swaps = prometheus.Counter("bundle_swaps", "New bundles", ["result"], **names)
        follower.on_swap = lambda ok: swaps.labels("served" if ok else "refused").inc()
        self._served, self._scores = _Served(follower.bundle), dict[str, ScoreCounts]()
        self.registry.register(self)

    def replied(self, path: str, status: int, seconds: float) -> None:
        path = path if path in ROUTES else "other"
        self._requests.labels(path, status).inc()
        self._seconds.labels(path).observe(seconds)

    def answered(self, answer: Answer) -> None:
        for result, rows in answer.events.items():
            self._events.labels(result).inc(rows)
        if answer.tally is None or not answer.tally[0]:
            return
        self._rows.inc(answer.tally[0])
        if answer.version == (bundle := self._follower.bundle).version:
            self._served = self._served_by(bundle)
            self._served.add(answer)
        for label, counts in answer.scores.items():
            if label in self._scores and self._scores[label].edges == counts.edges:
                self._scores[label].add(counts)
            else:
                self._scores[label] = counts

    def _served_by(self, bundle: Bundle) -> _Served:
        return self._served if self._served.version == bundle.version else _Served(bundle)

    def collect(self) -> Iterator[Metric]:
        bundle = self._follower.bundle
        yield from self._of_the_server(bundle)
        yield from self._of_skew(bundle)
        yield from _of_processes([os.getpid(), *self._follower.processes])

    def _of_the_server(self, bundle: Bundle) -> Iterator[Metric]:
        follower, admission = self._follower, self._admission
        info = GaugeMetricFamily("clickrank_bundle_info", "The bundle in use", labels=["version"])
        info.add_metric([bundle.version], 1)
        yield info
        trained = datetime.fromisoformat(bundle.origin.trained or bundle.origin.exported)
        gauges = {
            "bundle_age_seconds": (
                "Since its model was trained",
                time.time() - trained.timestamp(),
            ),
            "state_up": ("Whether live events can be read", follower.store_problem is None),
            "workers": ("Processes that can score", sum(map(bool, follower.processes))),
            "admitted_requests": ("Waiting or being scored", admission.requests),
            "admitted_bytes": ("Of large bodies and replies", admission.held_bytes),
        }
        if isinstance(store := follower.store, MemoryStore):
            gauges["state_bytes"] = ("Of the live events in memory", store.bytes)
            yield CounterMetricFamily("clickrank_state_evictions", "Keys dropped", store.evicted)
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"clickrank_{name}", meaning, value)

    def _of_skew(self, bundle: Bundle) -> Iterator[Metric]:
        served, training = self._served_by(bundle), bundle.training
        rows = served.tally.counts[0]
        figures = {
            ("feature_missing_share", "Of rows", "feature"): (
                served.tally.missing,
                training.missing,
            ),
            ("feature_unknown_share", "Of ids", "feature"): (
                served.tally.unknown,
                training.unknown,
            ),
            ("score_mean", "The mean prediction", "label"): (
                {label: total / rows for label, total in served.sums.items() if rows},
                {
                    label: found.total / sum(found.counts)
                    for label, found in training.scores.items()
                },
            ),
        }
        for (name, meaning, key), both in figures.items():
            family = GaugeMetricFamily(f"clickrank_{name}", meaning, labels=[key, "source"])
            for source, values in zip(("served", "training"), both, strict=True):
                for of, value in values.items():
                    family.add_metric([of, source], value)
            yield family
        scores = HistogramMetricFamily("clickrank_score", "Predictions", labels=["label", "source"])
        for source, by_label in (("served", self._scores.copy()), ("training", training.scores)):
            for label, counts in by_label.items():
                edges = [*map(str, counts.edges), "+Inf"]
                buckets = list(zip(edges, accumulate(counts.counts), strict=True))
                scores.add_metric([label, source], buckets, counts.total)
        yield scores


def _of_processes(ids: list[int | None]) -> Iterator[Metric]:
    """The usual `process_` metrics, for the server and for each of its workers."""
    families: dict[str, Metric] = {}
    for place, pid in enumerate(ids):
        collector = prometheus.ProcessCollector(pid=pid.__str__, registry=None)
        labels = {"process": f"worker{place}" if place else "server"}
        for found in collector.collect() if pid else ():
            samples = [sample._replace(labels=labels) for sample in found.samples]
            found.samples = []
            families.setdefault(found.name, found).samples += samples
    return iter(families.values())
