"""Chooses the days that a new one is compared with, and tells a lasting change from a one-off."""

from clickrank.pipeline.config.schema import DailySettings
from clickrank.pipeline.daily import checks
from clickrank.pipeline.daily.checks import FEWER_ROWS, LOST_SKILL, MORE_ROWS, Objection
from clickrank.pipeline.daily.periods import WEEKS_REMEMBERED, last_days
from clickrank.pipeline.daily.profiles import Profile
from clickrank.pipeline.daily.verdicts import HeldBack, Verdict
from clickrank.pipeline.sources.files import natural_order


def recent(day: Profile, accepted: list[Profile], limits: DailySettings) -> list[Profile]:
    """The baseline: the last days since any lasting change, at the same hour if there are such."""
    since = [other for other in accepted if not other.superseded]
    alike = [other for other in since if other.period.hour == day.period.hour]
    return (alike or since)[-limits.baseline_days :]


def objections(
    day: Profile, accepted: list[Profile], held: list[HeldBack], limits: DailySettings
) -> list[Objection]:
    """Compares a day with its baseline, unless it is just like a week before.

    A day that was held back counts as that precedent too, once a usual day has followed it.
    Otherwise no weekend could ever become one.
    """
    usual = recent(day, accepted, limits)
    alike = [other for other in usual if other.period.hour == day.period.hour]
    found = list(checks.objections(day, usual, limits))
    if not alike:  # nothing is known yet of this hour, so only damage can be told
        found = [one for one in found if one.broken or one.topic == LOST_SKILL]
    if len(accepted) == 1:  # a first day is often only part of one
        found = [one for one in found if one.topic != MORE_ROWS]
    latest = max((natural_order(other.day) for other in alike), default=[])
    passed = [one.profile for one in held if natural_order(one.day.name) < latest]
    for other in [*accepted, *passed] if found else ():
        same_weekday = day.period.is_weeks_after(other.period)
        if same_weekday and not any(checks.objections(day, [other], limits)):
            found = [one for one in found if not _is_excused(one, other)]
    day.waived = [one.topic for one in found if one.broken]
    return found


def _is_excused(objection: Objection, precedent: Profile) -> bool:
    if objection.broken:
        return objection.topic in precedent.waived
    return objection.topic != LOST_SKILL


def lasting(
    day: Profile, found: list[Objection], earlier: list[Verdict], limits: DailySettings
) -> list[HeldBack] | None:
    """Returns the days held back for the same change, if it has now lasted long enough.

    `earlier` are the verdicts before this day, in order. A broken day among them neither counts nor
    breaks the run, while a published one at the same hour shows that the change had ended.
    """
    topics, run = {objection.topic for objection in found}, []
    for verdict in reversed(earlier):
        if verdict.period.hour == day.period.hour:
            if verdict.status == "published":
                break
            run += [verdict.held] if verdict.held else []
    shared = [(held, _shared_topics(day, held, limits) & topics) for held in run]
    if any(sum(topic in own for _, own in shared) + 1 < limits.lasting_days for topic in topics):
        return None
    agreeing = [held.day.name for held, own in shared if own][: limits.lasting_days]
    since = natural_order(agreeing[-1] if agreeing else day.day)
    # A day that also differs in some way of its own is a one-off, and stays out.
    others = {held.day.name for held, own in shared if own != set(held.topics)}
    return [
        verdict.held
        for verdict in earlier
        if verdict.held
        and natural_order(verdict.day) >= since
        and topics.issuperset(verdict.held.topics)
        and verdict.day not in others
    ]


def _shared_topics(day: Profile, held: HeldBack, limits: DailySettings) -> set[str]:
    """The held day's topics in which this day is like it, and not just unlike the baseline."""
    apart = {one.topic.split(" ", 1)[1] for one in checks.objections(day, [held.profile], limits)}
    apart -= {FEWER_ROWS.split(" ")[1]}  # a weekend may fall within a lasting change in traffic
    return {topic for topic in held.topics if topic.split(" ", 1)[1] not in apart}


def extended(accepted: list[Profile], new: list[Profile], limits: DailySettings) -> list[Profile]:
    """The profiles to keep once `new` are accepted: enough for the baseline and the precedents."""
    return last_days([*accepted, *new], max(limits.baseline_days, 7 * WEEKS_REMEMBERED))


def superseded(accepted: list[Profile], since: str) -> list[Profile]:
    """Marks the days before a lasting change, which are no longer a baseline."""
    return [
        profile.model_copy(update={"superseded": True})
        if natural_order(profile.day) < natural_order(since)
        else profile
        for profile in accepted
    ]
