"""From a real log's raw text to the validation AUC of the best tuned peer, as one command."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.measure import Table
from benchmarks.real_logs import available, real_log, run_on
from benchmarks.tuning import PEERS, trials

RACED = [name for name in PEERS if name != "scikit-learn's LR"]
SPLITS = ("train", "valid")
MARGINS = (0, 0.002)
"""A peer's last thousandths take it long, so the race is also run to a little below its best."""
WIDE = ("model.embedding_dim=32", "model.vector_gain=24", "model.mlp=[256,128]")
OUR_SETTINGS = {
    **{f"{n} epoch{'s' * (n > 1)}": (f"train.epochs={n}",) for n in (1, 2, 3, 4)},
    "the defaults": (),
    "wide": (*WIDE, "features.min_count=2", "train.epochs=8"),
}
"""As each peer stops at the bar, we take the first of these that reaches it."""
ROUNDS = 3


def _stages_to(bar, trial):
    return next((n for n, (_, auc) in enumerate(trial["curve"], 1) if auc >= bar), None)


def _quickest_trial(name, log, bar):
    """The options, and the stages, with which a peer reaches the bar soonest, if it does."""

    def seconds(trial):
        steps = [later - at for (at, _), (later, _) in pairwise(trial["curve"])]
        return _stages_to(bar, trial) * median(steps or [0])

    reaching = [trial for trial in trials(name, log) if trial["valid"] >= bar]
    if best := min(reaching, key=seconds, default=None):
        return best["options"] | {"stages": _stages_to(bar, best)}
    return None


def _peer_seconds(name, log, options):
    """Until its last stage ends. It saves no model, and writes no scores."""
    done = PEERS[name].run(log, options, SPLITS)
    return done.result["curve"][-1][0] - done.began


def _ours(log, settings):
    monitor = f"train.monitor={log.metric}"
    done, metrics = run_on(log, Path(log.folder, "race"), monitor, *settings, splits=SPLITS)
    return done.seconds, metrics["valid"][log.metric]


def _rows(title):
    log = real_log(title)
    best = max(trial["valid"] for name in RACED for trial in trials(name, log))
    our_auc = cache(lambda setting: _ours(log, OUR_SETTINGS[setting])[1])
    for bar in (best - margin for margin in MARGINS):
        entered = {name: found for name in RACED if (found := _quickest_trial(name, log, bar))}
        first = {name: _peer_seconds(name, log, options) for name, options in entered.items()}
        fastest = min(first, key=first.get)
        print(title, json.dumps(first), json.dumps(entered[fastest]), flush=True)
        setting = next((name for name in OUR_SETTINGS if our_auc(name) >= bar), None)
        if setting is None:
            reached = f"reaches {max(map(our_auc, OUR_SETTINGS)):.4f}"
            yield title, f"{bar:.4f}", fastest, f"{first[fastest]:.1f}", reached, "", ""
            continue
        theirs, own = [first[fastest]], [_ours(log, OUR_SETTINGS[setting])[0]]
        while len(own) < ROUNDS:
            theirs.append(_peer_seconds(fastest, log, entered[fastest]))
            own.append(_ours(log, OUR_SETTINGS[setting])[0])
        ratio = median(other / mine for other, mine in zip(theirs, own, strict=True))
        times = (f"{median(seconds):.1f}" for seconds in (theirs, own))
        yield title, f"{bar:.4f}", fastest, next(times), setting, next(times), f"{ratio:.2f}x"


def race():
    header = ["log", "validation AUC", "fastest peer", "seconds", "clickrank", "seconds", "ours is"]
    with Table("race", *header) as table:
        for title in available():
            for row in _rows(title):
                table.add(*row)
