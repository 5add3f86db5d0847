"""From a real log's raw text to the validation AUC of the best tuned peer, as one command."""

from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.measure import Table
from benchmarks.real_logs import available, real_log, run_on
from benchmarks.tuning import PEERS, trials, tuned

RACED = [name for name in PEERS if name != "scikit-learn's LR"]
SPLITS = ("train", "valid")
MARGINS = (0, 0.002)
"""A peer's last thousandths take it long, so the race is also run to a little below its best."""
OUR_SETTINGS = {
    **{f"{n} epoch{'s' * (n > 1)}": (f"train.epochs={n}",) for n in (1, 2, 3, 4)},
    "the default epochs": (),
}
"""As each peer stops at the bar, we take the first of these that reaches it."""
RECIPES = {
    "Frappe": (
        "features.crosses=[{of: [user, item]}]",
        "features.min_count=1",
        "train.embedding_penalty=300",
    )
}
"""What `jobs/configs` adds to the required keys, for the logs that have a recipe there."""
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


def _raced(log, bar, ours):
    """The fastest peer to reach the bar, its seconds, ours, and the ratio. The two take turns."""
    entered = {name: found for name in RACED if (found := _quickest_trial(name, log, bar))}
    first = {name: _peer_seconds(name, log, options) for name, options in entered.items()}
    fastest = min(first, key=first.get)
    theirs, own = [first[fastest]], [ours()[0]]
    while len(own) < ROUNDS:
        theirs.append(_peer_seconds(fastest, log, entered[fastest]))
        own.append(ours()[0])
    ratio = median(other / mine for other, mine in zip(theirs, own, strict=True))
    return fastest, f"{median(theirs):.1f}", f"{median(own):.1f}", f"{ratio:.2f}x"


def _rows(title):
    """Where we fall short of the best peer, the race is to the best that we do reach."""
    log, recipe = real_log(title), RECIPES.get(title, ())
    ours = {name: partial(_ours, log, (*recipe, *own)) for name, own in OUR_SETTINGS.items()}
    our_auc = cache(lambda setting: ours[setting]()[1])
    for best, name in sorted(((tuned(name, log)["valid"], name) for name in RACED), reverse=True):
        if not any(our_auc(setting) >= best for setting in ours):
            reached = f"{max(map(our_auc, ours)):.4f} at best"
            yield title, f"{best:.4f}", reached, name, "", "", "not reached"
            continue
        for bar in (best - margin for margin in MARGINS):
            setting = next(setting for setting in ours if our_auc(setting) >= bar)
            yield title, f"{bar:.4f}", setting, *_raced(log, bar, ours[setting])
        return


def race():
    header = [
        "log",
        "validation AUC",
        "clickrank",
        "fastest peer",
        "its seconds",
        "ours",
        "ours is",
    ]
    with Table("race", *header) as table:
        for title in available():
            for row in _rows(title):
                table.add(*row)
