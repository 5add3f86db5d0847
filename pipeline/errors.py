"""Defines the errors that end a command with one message and no traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class Failure(Exception):
    """The job cannot go on, for a reason that one message can explain.

    A command prints the message and exits with `exit_status`, since a traceback would not help the
    user. This class itself is raised when the input is not at fault, as when a rank dies.
    """

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class Transient(Failure):
    """A process has died or is stuck. A restart may mend this, unlike a user's mistake."""


class UserError(Failure):
    """A problem that the user can fix. The message names the cause and the place."""

    exit_status = 2


class NotFinite(UserError):
    """Training has produced an infinity or a NaN. The argument names the value that overflowed."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is no longer finite, so training has stopped and saved no more. "
            "Lower the learning rates, set train.clip_norm, or transform very large numbers."
        )


class Interrupted(Failure):
    """The job was told to stop, and saved a checkpoint first."""

    exit_status = 143


class Stale(Failure):
    """The daily loop's live model has fallen behind, so a person should look at it."""

    exit_status = 3


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns a sentence that suggests the nearest of `known`, or "" if none is near."""
    nearest = get_close_matches(word[:200], list(known), 1, cutoff)  # a key may be huge
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def excerpt(value: object, limit: int = 80) -> str:
    """Quotes a user's value for a message, cut to `limit` and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def printable(text: str) -> str:
    """Escapes control characters, so that a file name or a log value cannot steer a terminal."""
    return re.sub(r"[^\n -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], text)
