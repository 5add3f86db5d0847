"""From a real log's raw text to the validation AUC of the best tuned peer, as one command."""

from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.accuracy import frappe_recipe
from benchmarks.measure import CLICKRANK, Table, run
from benchmarks.real_logs import available, real_log, settings_of
from benchmarks.seeds import fresh_config
from benchmarks.tuning import PEERS, trials, tuned
from benchmarks.workload import metrics

RACED = [name for name in PEERS if name != "scikit-learn's LR"]
SPLITS = ("train", "valid")
MARGINS = (0, 0.002)
"""A peer's last thousandths take it long, so the race is also run to a little below its best."""
OUR_SETTINGS = {
    **{f"{n} epoch{'s' * (n > 1)}": (f"train.epochs={n}",) for n in (1, 2, 3, 4)},
    "the default epochs": (),
}
"""As each peer stops at the bar, we take the first of these that reaches it."""
ROUNDS, START_SECONDS, OUTPACED = 3, 5, 4


def _stages_to(bar, trial):
    return next((n for n, (_, auc) in enumerate(trial["curve"], 1) if auc >= bar), None)


def _entrants(log, bar):
    """The options with which each peer reaches the bar soonest, going by its trials.

    A peer that was several times slower there than another cannot be the fastest, and is left out.
    """

    def seconds(trial):
        steps = [later - at for (at, _), (later, _) in pairwise(trial["curve"])]
        return START_SECONDS + _stages_to(bar, trial) * median(steps or [0])

    reaching = ([own for own in trials(name, log) if own["valid"] >= bar] for name in RACED)
    quickest = [min(own, key=seconds) for own in reaching if own]
    return {
        trial["peer"]: trial["options"] | {"stages": _stages_to(bar, trial)}
        for trial in quickest
        if seconds(trial) <= OUTPACED * min(map(seconds, quickest))
    }


def _peer_seconds(name, log, options):
    """Until its last stage ends. It saves no model, and writes no scores."""
    done = PEERS[name].run(log, options, SPLITS)
    return done.result["curve"][-1][0] - done.began


def _ours(log, settings, overrides):
    config = fresh_config(settings, Path(log.folder, "race"))
    fixed = ["train.precision=fp32", f"train.monitor={log.metric}"]
    done = run(*CLICKRANK, "run", config, *fixed, *overrides)
    return done.seconds, metrics(config)["valid"][log.metric]


def _raced(log, bar, ours):
    """The fastest peer to reach the bar, its seconds, ours, and the ratio. The two take turns."""
    entered = _entrants(log, bar)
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
    settings = settings_of(log := real_log(title), SPLITS)
    if title == "Frappe":  # the only log that has a recipe in `jobs/configs`
        settings = frappe_recipe("dcn_v2") | {"data": settings["data"]}
    ours = {name: partial(_ours, log, settings, own) for name, own in OUR_SETTINGS.items()}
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
