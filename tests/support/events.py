"""Synthetic feeds, and counters and histories worked out by a plain loop over their events."""

import math

import numpy as np
import polars as pl
import pyarrow as pa

from clickrank.pipeline.config import parse_config
from clickrank.pipeline.config.tracked import microseconds
from clickrank.pipeline.encoding.columns import counted_columns
from clickrank.pipeline.encoding.ids import hash_of
from tests.support.logs import keyed

START = 1_700_006_400  # a midnight
FEED = {
    "sparse": ["user"],
    "refresh": "10m",
    "counters": [
        {"by": "item", "half_lives": ["30m", "1d"]},
        {"by": ["user", "item"], "half_lives": ["1d"]},
    ],
    "histories": [{"of": "item", "by": "user", "when": "clicked", "length": 4}],
}


def feed(requests, day=0, days=1, seed=0):
    """Items live for eight hours, so only counters can tell a later day's good ones."""
    draw = np.random.default_rng([seed, day])
    time = np.sort(draw.integers(days * 86_400, size=requests)).repeat(4) + day * 86_400
    item = time // 1800 + draw.integers(16, size=len(time))
    quality = np.random.default_rng(1).normal(size=10_000)[item]
    return pl.DataFrame(
        {
            "time": START + time,
            "request": day * 10**6 + np.arange(requests).repeat(4),
            "user": [f"u{user}" for user in draw.integers(40, size=requests).repeat(4)],
            "item": item,
            "clicked": (draw.random(len(time)) < 1 / (1 + np.exp(1 - 1.5 * quality))).astype(int),
        }
    )


def feed_config(log, output, features=FEED, **changes):
    settings = {
        "output": str(output),
        "data": {"train": log, "label": "clicked", "time": "time", "split": {"by": "time"}},
        "features": features,
        "model": {"embedding_dim": 4, "mlp": [16], "dropout": 0},
        "train": {"batch_size": 250, "epochs": 3, "precision": "fp32", "device": "cpu"},
        "evaluation": {"request": "request"},
    }
    return parse_config(settings, keyed(changes))


def by_a_loop(config, events, asking=None):
    """The features of each row of `asking`, by name. Rows are dicts, with times in seconds."""
    features, asking = config.features, events if asking is None else asking
    refresh, found = microseconds(features.refresh) / 1e6, {}
    request = config.evaluation.request

    def together(row):
        own = request and row[request] is not None
        return [r for r in asking if r[request] == row[request]] if own else [row]

    for row in asking:
        tick = min(other["time"] for other in together(row)) // refresh
        earlier = sorted(
            (e for e in events if e["time"] // refresh < tick), key=lambda e: e["time"]
        )
        values = {}
        longest = max((microseconds(t) for c in features.counters for t in c.half_lives), default=0)
        everyone = _remembered(earlier, tick, refresh, longest)
        for counter in features.counters:
            own = _of_key(earlier, row, counter.by)
            values |= _counted(config, counter, own, everyone, tick, refresh)
        for history in features.histories:
            oldest = tick - math.ceil(microseconds(history.max_age) / 1e6 / refresh)
            listed = sorted(
                (e["time"], hash_of(str(e[history.of])))
                for e in _of_key(earlier, row, history.by) or ()
                if e[history.of] is not None
                and (not history.when or (e[history.when] or 0) > 0)
                and e["time"] // refresh >= oldest
            )
            values[history.output] = [value for _, value in listed[-history.length :]]
        for name, value in values.items():
            found.setdefault(name, []).append(value)
    return found


def _of_key(events, row, names):
    if any(row[name] is None for name in names):
        return None
    return [event for event in events if all(event[name] == row[name] for name in names)]


def _remembered(events, tick, refresh, longest):
    """Going back from the tick, the events up to the first silence of 16 half-lives."""
    kept = []
    for event in reversed(events):
        if tick - event["time"] // refresh > math.ceil(16 * longest / 1e6 / refresh):
            break
        tick = event["time"] // refresh
        kept.append(event)
    return kept


def _counted(config, counter, own, everyone, tick, refresh):
    if own is None:
        return dict.fromkeys([*counter.decayed, counter.age], math.nan)
    own = _remembered(own, tick, refresh, max(map(microseconds, counter.half_lives)))
    found = {counter.age: (tick - own[-1]["time"] // refresh) * refresh / 60 if own else math.nan}
    kinds, prior = {x.name: x.kind for x in config.data.all_labels}, counter.smoothing
    for life in counter.half_lives:

        def total(events, name, life=life):
            ages = [(tick - e["time"] // refresh) * refresh * 1e6 for e in events]
            values = [(e[name] or 0) if name else 1 for e in events]
            return sum(
                v * 0.5 ** (a / microseconds(life)) for v, a in zip(values, ages, strict=True)
            )

        shown = found[counter.output("shown", life)] = total(own, None)
        found[counter.output("shown_share", life)] = math.log(
            (shown + 1) / (total(everyone, None) + 1)
        )
        share = total(own, counter.expected) / max(total(everyone, counter.expected), 1e-20)
        for label in counter.labels:
            observed, expected = total(own, label), share * total(everyone, label)
            found[counter.output(label, life)] = observed
            found[counter.output(f"{label}_rate", life)] = (
                math.log((observed + prior) / (expected + prior))
                if kinds[label] == "binary"
                else (observed - expected) / (shown + prior)
            )
    return found


def by_name(config, table):
    return {c.source: table[c.name].to_pylist() for c in counted_columns(config.features)}


def stored_features(job, split):
    """A split's counters and histories as training reads them, with its times in seconds."""
    split, columns = getattr(job.splits, split), counted_columns(job.config.features)
    names = [column.name for column in columns]
    table = pa.concat_tables(split.read(split.cover(0, split.rows), [*names, "time"]))
    return by_name(job.config, table), table["time"].to_numpy() // 10**6


def assert_same_features(found, expected):
    for name, values in expected.items():
        if ":history" in name:
            assert found[name] == values, name
        else:
            np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
