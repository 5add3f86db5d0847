"""Where a server keeps the events that came after its bundle: in its own memory, or in Valkey.

A store only moves bytes. It appends records to each key's string and never computes with them, so
that replicas cannot overwrite each other, and the update rule stays in one place.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from clickrank.pipeline import progress
from clickrank.pipeline.errors import Failure, UserError

SEEN_SECONDS = 3600
"""How long a row is remembered, so that a repeat of it is not counted."""
READ_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS = 0.25, 5.0
RETRY_SECONDS = 1.0
"""After a failure, Valkey is left alone for this long, so that requests do not each wait for it."""
BYTES_A_KEY, BYTES_AN_ID = 280, 90
"""About what Python takes for a key beside its records, and for an id in a set."""


class Additions(NamedTuple):
    """One tracker's new records, as a string for each of some keys."""

    names: list[bytes]
    values: list[bytes]
    seconds: int
    """A key is deleted once nothing has been added to it for this long."""
    step: int
    """A key needs folding whenever its length passes a multiple of this."""


class Appended(NamedTuple):
    repeats: set[bytes]
    """The ids that were already seen. If there are any, nothing was written."""
    grown: dict[bytes, bytes]
    """The keys that need folding, and what they now hold."""


class StoreDown(Failure):
    """The store did not answer. Scoring goes on without it, but events cannot be taken."""


class EventStore(ABC):
    """Strings of bytes by name, with the three operations that live counting needs."""

    problem: str | None = None
    """Why the store failed the last time that it was asked, if it did."""

    @abstractmethod
    def read(self, names: Sequence[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    def append(self, additions: Sequence[Additions], ids: Mapping[bytes, list[bytes]]) -> Appended:
        """Adds the ids to the sets that they are listed under, and the records, all or none."""

    @abstractmethod
    def replace(self, changes: Mapping[bytes, tuple[bytes, bytes]]) -> None:
        """Replaces the beginning of each key's string, unless that is no longer the old value."""


def open_store(url: str | None, most_bytes: float = math.inf) -> EventStore:
    """`most_bytes` limits a store in memory. Valkey has its own `maxmemory`."""
    return ValkeyStore(url) if url else MemoryStore(most_bytes)


class MemoryStore(EventStore):
    """Keeps the events in this process, so they last only as long as it does.

    Past `most_bytes`, it drops the keys that have gone longest without an event. To refuse events
    instead would let every counter go stale, the busy ones included.
    """

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._most_bytes, self.bytes, self.evicted = most_bytes, 0, 0
        self._lock = threading.Lock()
        self._values: dict[bytes, Any] = {}
        self._written: dict[int, OrderedDict[bytes, float]] = defaultdict(OrderedDict)
        """By the seconds for which keys are kept: when each was last written, oldest first."""

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        with self._lock:
            return list(map(self._values.get, names))

    def append(self, additions: Sequence[Additions], ids: Mapping[bytes, list[bytes]]) -> Appended:
        with self._lock:
            now, values, grown = time.monotonic(), self._values, {}
            self._expire(now)
            if repeats := {
                i for name in ids.keys() & values.keys() for i in ids[name] if i in values[name]
            }:
                return Appended(repeats, {})
            for name, listed in ids.items():
                self.bytes -= _size(values.get(name))
                values.setdefault(name, set()).update(listed)
                self.bytes += _size(values[name])
            self._touch(list(ids), SEEN_SECONDS, now)
            for names, added, seconds, step in additions:
                for name, value in zip(names, added, strict=True):
                    self.bytes += len(value) if name in values else _size(value)
                    values[name] = whole = values.get(name, b"") + value
                    if len(whole) % step < len(value):
                        grown[name] = whole
                self._touch(names, seconds, now)
            self._evict()
            return Appended(set(), grown)

    def _touch(self, names: list[bytes], seconds: int, now: float) -> None:
        written = self._written[seconds]
        for name in names:
            written[name] = now
            written.move_to_end(name)

    def _expire(self, now: float) -> None:
        for seconds, written in self._written.items():
            while written and next(iter(written.values())) < now - seconds:
                self._drop_oldest(written)

    def _drop_oldest(self, written: OrderedDict[bytes, float]) -> None:
        self.bytes -= _size(self._values.pop(written.popitem(last=False)[0]))

    def _evict(self) -> None:
        if self.bytes > self._most_bytes and not self.evicted:
            progress.say(
                "Warning: the live events fill --max-state-mb, so those of the least recent keys "
                "are dropped. Raise it, publish bundles more often, or use --state."
            )
        while self.bytes > self._most_bytes:
            lists = filter(None, self._written.values())
            self._drop_oldest(min(lists, key=lambda written: next(iter(written.values()))))
            self.evicted += 1

    def replace(self, changes: Mapping[bytes, tuple[bytes, bytes]]) -> None:
        with self._lock:
            for name, (old, new) in changes.items():
                if self._values.get(name, b"").startswith(old):
                    self._values[name] = new + self._values[name][len(old) :]
                    self.bytes += len(new) - len(old)


def _size(value: bytes | set[bytes] | None) -> int:
    if value is None:
        return 0
    return BYTES_A_KEY + len(value) * (BYTES_AN_ID if isinstance(value, set) else 1)


# The keys are the sets of ids, and then each tracker's keys. The arguments are the number of sets
# and their lifetime, each set's new ids as one string, and for each tracker its number of keys,
# their lifetime, its step and its values.
APPEND = """
local sets, repeats, grown = tonumber(ARGV[1]), {}, {}
for set = 1, sets do
    local ids = ARGV[2 + set]
    for first = 1, #ids * redis.call('EXISTS', KEYS[set]), 8 do
        local id = ids:sub(first, first + 7)
        if redis.call('SISMEMBER', KEYS[set], id) == 1 then repeats[#repeats + 1] = id end
    end
end
if #repeats > 0 then return {repeats, grown} end
for set = 1, sets do
    local ids = ARGV[2 + set]
    for first = 1, #ids, 8 do redis.call('SADD', KEYS[set], ids:sub(first, first + 7)) end
    redis.call('EXPIRE', KEYS[set], ARGV[2])
end
local key, at = sets, 3 + sets
while at <= #ARGV do
    local count, seconds, step = tonumber(ARGV[at]), ARGV[at + 1], tonumber(ARGV[at + 2])
    for index = 1, count do
        local name, value = KEYS[key + index], ARGV[at + 2 + index]
        if redis.call('APPEND', name, value) % step < #value then
            grown[#grown + 1] = {name, redis.call('GET', name)}
        end
        redis.call('EXPIRE', name, seconds)
    end
    key, at = key + count, at + 3 + count
end
return {repeats, grown}
"""
REPLACE = """
for index, name in ipairs(KEYS) do
    local old, whole = ARGV[2 * index - 1], redis.call('GET', name)
    if whole and whole:sub(1, #old) == old then
        redis.call('SET', name, ARGV[2 * index] .. whole:sub(#old + 1), 'KEEPTTL')
    end
end
"""


class ValkeyStore(EventStore):
    """Keeps the events in a Valkey or Redis server, which replicas share and which outlives them.

    Each operation is one command, so it takes one round trip and is atomic.
    """

    def __init__(self, url: str) -> None:
        import valkey

        def client(seconds: float) -> Any:
            return valkey.from_url(url, socket_timeout=seconds, socket_connect_timeout=seconds)

        try:
            self._reader, writer = client(READ_TIMEOUT_SECONDS), client(WRITE_TIMEOUT_SECONDS)
        except ValueError:  # The URL is not quoted, because it may hold a password.
            raise UserError(
                "The state must be a URL such as valkey://host:6379/0, redis://, valkeys:// or unix://."
            ) from None
        self._append, self._replace = map(writer.register_script, (APPEND, REPLACE))
        self._errors, self._failed_at = valkey.ValkeyError, -RETRY_SECONDS

    @contextmanager
    def _asking(self) -> Iterator[None]:
        if self.problem and time.monotonic() - self._failed_at < RETRY_SECONDS:
            raise StoreDown(self.problem)
        self._failed_at = time.monotonic()  # so that while it is down, one request tries at a time
        try:
            yield
        except self._errors as error:
            problem = f"Valkey cannot be used: {str(error).rstrip('.')}."
            if self.problem is None:
                progress.say(f"{problem} Scoring goes on from the bundle's state.")
            self.problem, self._failed_at = problem, time.monotonic()
            raise StoreDown(problem) from None
        if self.problem:
            self.problem = None
            progress.say("Valkey answers again")

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        with self._asking():
            return self._reader.mget(names)

    def append(self, additions: Sequence[Additions], ids: Mapping[bytes, list[bytes]]) -> Appended:
        arguments: list[Any] = [len(ids), SEEN_SECONDS, *map(b"".join, ids.values())]
        for names, values, seconds, step in additions:
            arguments += [len(names), seconds, step, *values]
        with self._asking():
            repeats, grown = self._append([*ids, *chain(*(a.names for a in additions))], arguments)
        return Appended(set(repeats), dict(grown))

    def replace(self, changes: Mapping[bytes, tuple[bytes, bytes]]) -> None:
        with self._asking():
            self._replace(list(changes), list(chain(*changes.values())))
