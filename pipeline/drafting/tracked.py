"""Drafts counters and a history, for a log that has a time, a user and an item."""

import numpy as np

from clickrank.pipeline.config.tracked import microseconds
from clickrank.pipeline.drafting import evidence, names
from clickrank.pipeline.drafting.document import Draft
from clickrank.pipeline.drafting.roles import FEW_VALUES, Role

HALF_LIVES = ["30m", "3h", "1d", "7d", "30d", "180d"]
REFRESHES = ["5m", "1h", "1d"]
HISTORY_LENGTH = 20


def find_item(roles: dict[str, Role], user: str, named: str | None) -> str | None:
    """What was shown: a column that is named so or else, with the most ids, varies for a user."""
    ranked = []
    for name, role in roles.items():
        if role.kind != "id" or name == user or role.outcome or role.codes.max() < FEW_VALUES:
            continue
        if name == named or not (
            names.is_named(name, f"{names.USER}|{names.REQUEST}|{names.SESSION}|{names.POSITION}")
            or evidence.is_attribute(role.codes, [roles[user].codes])
        ):
            ranked.append((name == named, names.is_named(name, names.ITEM), role.codes.max(), name))
    return max(ranked)[-1] if ranked else None


def draft_tracked(found: Draft, user: str, item: str, moments: np.ndarray) -> bool:
    """Fits the times to the log's length and precision. Returns False if it is too short."""
    step = np.gcd.reduce(moments - moments.min())
    refresh = next((time for time in REFRESHES if microseconds(time) >= step), REFRESHES[-1])
    lives = [t for t in HALF_LIVES if microseconds(refresh) <= microseconds(t) <= np.ptp(moments)]
    if not (lives := lives[-3:]):
        return False
    found.tracked = {
        "refresh": refresh,
        "counters": [
            {"by": item, "half_lives": lives},
            {"by": user, "half_lives": lives},
            {"by": [user, item], "half_lives": lives[-1:]},
        ],
        "histories": [
            {"of": item, "by": user, "when": found.data["label"], "length": HISTORY_LENGTH}
        ],
    }
    return True
