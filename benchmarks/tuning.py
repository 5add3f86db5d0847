"""Tunes each peer on a real log, by its validation rows.

Trials are kept in `trials/` beside the log's files. Delete those after changing a peer's code.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import peer
from benchmarks.seeds import ONE_THREAD, SPLITS

SEARCH_SECONDS = 600
"""Every trial finishes, but none begins once a peer has trained for this long on a log."""


class Peer(NamedTuple):
    environment: str
    script: str
    learner: str
    start: dict | str
    """The options to try first, or the peer whose best options those are."""
    changes: list[list[dict]]
    """The changes of each inner list are tried in turn, for as long as each gains."""

    def run(self, log, options, splits=SPLITS, env=None):
        arguments = self.learner, log.folder, json.dumps(options), *splits
        return peer(self.environment, self.script, *arguments, env=env)


NETWORK = {"model": "dcn_v2", "cross_layers": 2, "dim": 8, "mlp": [128, 64], "batch_norm": True}
NETWORK |= {"dropout": 0.2, "penalty": 1e-3, "rate": 3e-3, "batch": 2048, "buckets": True}
NETWORK_CHANGES = [
    [{"penalty": 1e-2}, {"penalty": 1e-1}],
    [{"rate": 1e-3}],
    [{"model": "deepfm"}],
    [{"dim": 16, "mlp": [256, 128]}, {"dim": 32}],
    [{"dropout": 0.4}],
    [{"penalty": 1e-4}],
    [{"batch": 512}],
]
LIBRARY_CHANGES = [[{"model": "deepfm"}], [{"model": "dcn_v2"}]]
PEERS = {
    "LightGBM": Peer(
        *("tabular", "tabular", "lightgbm"),
        {"learning_rate": 0.1},
        [
            [{"num_leaves": 127}],
            [{"cat_smooth": 100}],
            [{"feature_fraction": 0.5}],
            [{"min_data_per_group": 10}],
            [{"learning_rate": 0.05}],
            [{"cat_smooth": 1}],
        ],
    ),
    "CatBoost": Peer(
        *("tabular", "tabular", "catboost"),
        {"learning_rate": 0.15},
        [[{"depth": 8}], [{"learning_rate": 0.07}]],
    ),
    "scikit-learn's LR": Peer(
        "tabular", "tabular", "sklearn_lr", {"C": 0.2}, [[{"C": 0.02}], [{"C": 2}]]
    ),
    "plain PyTorch": Peer("rechub", "neural", "plain", NETWORK, NETWORK_CHANGES),
    "torch-rechub": Peer("rechub", "neural", "rechub", "plain PyTorch", LIBRARY_CHANGES),
    "FuxiCTR": Peer("fuxictr", "neural", "fuxictr", "plain PyTorch", LIBRARY_CHANGES),
}


def trial(name, log, options):
    """A trial takes one core, and several may run at once, so its times are only a rough guide."""
    key = hashlib.sha256(json.dumps([name, options], sort_keys=True).encode()).hexdigest()[:16]
    if not (path := Path(log.folder, "trials", f"{key}.json")).exists():
        result = PEERS[name].run(log, options, env=ONE_THREAD).result
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(result | {"peer": name, "options": options}))
    return json.loads(path.read_text())


def trials(name, log):
    """All the trials of a search that tries one change at a time, and keeps those that gain."""
    start = PEERS[name].start
    best = trial(name, log, tuned(start, log)["options"] if isinstance(start, str) else start)
    tried = [best]
    for changes in PEERS[name].changes:
        for change in changes:
            if sum(own["curve"][-1][0] - own["curve"][0][0] for own in tried) > SEARCH_SECONDS:
                return tried
            tried.append(trial(name, log, best["options"] | change))
            if tried[-1]["valid"] <= best["valid"]:
                break
            best = tried[-1]
    return tried


def tuned(name, log):
    return max(trials(name, log), key=lambda found: found["valid"])
