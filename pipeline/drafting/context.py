"""Finds the columns that say when, to whom and where a row was shown, and what followed.

These roles cannot be told from one column alone, so they are decided after each has a first guess.
"""

import re
from collections.abc import Iterator

import numpy as np

from clickrank.pipeline.drafting import evidence, names
from clickrank.pipeline.drafting.document import Draft
from clickrank.pipeline.drafting.roles import FEW_VALUES, ROW_ID, Role
from clickrank.pipeline.drafting.tracked import draft_tracked, find_item
from clickrank.pipeline.encoding import times
from clickrank.pipeline.evaluation import leaks
from clickrank.pipeline.preprocessing.fields import HOUR

FEWEST_TIMES = 5
"""A log needs this many distinct times to be split by them."""
MOST_POSITION = 10_000
REQUEST_OR_SESSION = f"{names.REQUEST}|{names.SESSION}"
ABOUT_THE_SAME = 48 * HOUR
"""A date in another zone is this close to the time that it is of."""
TELLING_AUC = 0.65
"""If the gap between two times predicts clicks this well, the later is the user's reaction."""
REQUEST_LASTS = HOUR // 60
"""The rows of one request are logged within this long of each other."""


def find_context(
    found: Draft, roles: dict[str, Role], labels: np.ndarray, item: str | None
) -> dict[str, Role]:
    """Enters these columns in the draft, and returns the roles that are left for the features.

    `item` is the column of what was shown, if that is already known.
    """
    roles = dict(roles)
    time = _event_time(roles, labels)
    moments = np.asarray(roles[time].values) if time else None
    fleeting = [
        name
        for name, role in roles.items()
        if role.kind in ("id", "number") and _is_fleeting(name, role, moments)
    ]
    users = (n for n, role in roles.items() if role.kind == "id" and names.is_named(n, names.USER))
    user, request = next(users, None), _request(roles, moments, fleeting)
    found.evaluation = {key: name for key, name in (("user", user), ("request", request)) if name}
    lasting = {name: role for name, role in roles.items() if name != request}
    # An item may be as short-lived as a news story, but its name must then say that it is one.
    for name in fleeting:
        if name not in (item, user) and not names.is_named(name, names.ITEM):
            lasting.pop(name, None)
    item = find_item(lasting, user, item) if user and user in lasting and time else None
    if user and item and draft_tracked(found, user, item, np.asarray(moments)):
        fleeting = [name for name in fleeting if name != item]
    for name in fleeting:
        roles[name] = Role("out", reason="its ids never recur later")
    for name in [request] if request else ():
        del roles[name]
    _offer_outcomes(found, roles, labels)
    if position := _position(roles):
        found.data["position"] = position
        del roles[position]
    found.data |= {"time": time} if time else {}
    found.data["split"] = {"by": "time" if time else "request" if request else "fraction"}
    for name, role in list(roles.items()):
        if role.kind == "time":
            features = list(_time_features(found, name, role, moments, set(roles)))
            roles[name] = role._replace(features=features)
    return roles


def _is_fleeting(name: str, role: Role, moments: np.ndarray | None) -> bool:
    """Whether the column has ids that later rows will not have. With no time, only a name tells."""
    if moments is None:
        return role.codes.max() >= FEW_VALUES and names.is_named(name, REQUEST_OR_SESSION)
    numbers = role.cells.numbers if role.cells and role.kind == "number" else None
    whole = numbers is None or bool((numbers == np.round(numbers)).all())
    return whole and evidence.never_recurs(role.codes, moments)


def _lasting_ids(roles: dict[str, Role]) -> list[np.ndarray]:
    """The codes of the columns that may identify users or items."""
    return [
        role.codes
        for name, role in roles.items()
        if role.kind == "id"
        and role.codes.max() >= FEW_VALUES
        and not (role.outcome or names.is_named(name, REQUEST_OR_SESSION))
    ]


def _event_time(roles: dict[str, Role], labels: np.ndarray) -> str | None:
    """The time at which rows were shown. Unlike an upload time, it varies for one item."""
    ranked = []
    for name, role in roles.items():
        if role.kind == "time" and role.values is not None:
            in_order, distinct = evidence.is_sorted(role.values), len(np.unique(role.values))
            whole = distinct >= FEWEST_TIMES and (role.values != times.MISSING).all()
            if whole and (in_order or not evidence.is_attribute(role.codes, _lasting_ids(roles))):
                ranked.append((in_order, distinct, name, role.values))
    first = [
        (in_order, distinct, name)
        for in_order, distinct, name, own in ranked
        if not any(_follows(own, other, labels) for *_, other in ranked)
    ]
    return max(first)[-1] if first else None


def _follows(later: np.ndarray, earlier: np.ndarray, labels: np.ndarray) -> bool:
    """Whether `later` records an event that followed, and is not just a finer `earlier`."""
    gaps = later - earlier
    if gaps.min() < 0 or not 0 < gaps.max() < ABOUT_THE_SAME:
        return False
    as_fine = 2 * len(np.unique(earlier)) >= len(np.unique(later))
    return as_fine or leaks.auc(gaps, labels) > TELLING_AUC


def _request(roles: dict[str, Role], moments: np.ndarray | None, fleeting: list[str]) -> str | None:
    """The column that groups the rows shown together or, failing that, a session's rows."""
    ranked = []
    for name, role in roles.items():
        if role.kind not in ("id", "number") and role.reason != ROW_ID:
            continue
        earlier, later = evidence.repeats(role.codes)
        if len(earlier) < FEW_VALUES or role.codes.max() < FEW_VALUES:
            continue
        named, session = (names.is_named(name, p) for p in (names.REQUEST, names.SESSION))
        if moments is None:
            suits, at_once = named or session, False
        else:
            at_once = np.quantile(np.abs(moments[later] - moments[earlier]), 0.95) <= REQUEST_LASTS
            brief = at_once or evidence.never_recurs(role.codes, moments)
            suits = ((named or session) and brief) or (at_once and name in fleeting)
        if suits and not names.is_named(name, names.USER):
            ranked.append((named, at_once, role.codes.max(), name))
    return max(ranked)[-1] if ranked else None


def _offer_outcomes(found: Draft, roles: dict[str, Role], labels: np.ndarray) -> None:
    """Takes what follows the click out of the features, and offers it as a label if it can be."""
    lasting = _lasting_ids(roles)
    items = [role.text for role in roles.values() if role.kind == "id" and role.text is not None]
    for name, role in roles.items():
        suspect = role.kind == "list" or re.search(names.OUTCOME, " ".join(names.words(name)))
        if (
            suspect
            and role.text is not None
            and evidence.names_clicked_item(role.text, items, labels)
        ):
            roles[name] = Role("out", reason="it names the item that was clicked")
            continue
        # A value that is the same in all of a user's or an item's rows is known beforehand.
        if role.outcome == "likely" and evidence.is_attribute(role.codes, lasting):
            continue
        if role.outcome:
            roles[name] = Role("out", reason="known only after the click")
            if role.label_kind:
                found.offered.append(
                    name if role.label_kind == "binary" else {"name": name, "kind": "number"}
                )


def _position(roles: dict[str, Role]) -> str | None:
    """The place where a row was shown. Unlike a sales rank, it varies for one item."""
    ranked = []
    for name, role in roles.items():
        numbers = role.cells.numbers if role.cells and role.kind in ("id", "number") else None
        if numbers is not None and names.is_named(name, names.POSITION):
            small = np.nanmin(numbers) >= -1 and np.nanmax(numbers) < MOST_POSITION
            others = _lasting_ids({key: other for key, other in roles.items() if key != name})
            if small and not evidence.is_attribute(role.codes, others):
                ranked.append(("position" in names.words(name), name))
    return max(ranked)[-1] if ranked else None


def _time_features(
    found: Draft, name: str, role: Role, shown_at: np.ndarray | None, taken: set[str]
) -> Iterator[dict[str, str]]:
    """Yields a time's hour and weekday as features, if they vary."""
    moments, splits = np.asarray(role.values), found.data.get("time") == name
    known = moments != times.MISSING
    if (
        not splits
        and shown_at is not None
        and np.abs(moments[known] - shown_at[known]).max() < ABOUT_THE_SAME
    ):
        found.leave_out(name, f"about the same time as {found.data['time']}")
        return
    if shown_at is None and not known.all():
        found.split_hint = f"; to split by {name!r}, drop the rows that lack it with data.where"
    hours = moments[known] // HOUR
    parts = [
        p for p, codes in {"hour": hours % 24, "weekday": hours // 24}.items() if np.ptp(codes)
    ]
    if splits and np.ptp(hours) < 24 * 10:
        # In so short a log, the held-out days may be weekdays that training never sees.
        parts = [part for part in parts if part != "weekday"]
    for part in parts:
        feature = f"{name}_{part}"
        yield {"name": feature + "_" * (feature in taken), "column": name, "part": part}
    if parts or splits:
        found.data |= role.options
    else:
        found.leave_out(name, "a time that hardly varies")
