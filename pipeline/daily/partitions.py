"""Finds the days in `data.train`, and decides which of them are complete."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources.files import HIVE_NULL, RawFile, natural_order
from clickrank.pipeline.sources.listing import find_files, fixed_root
from clickrank.pipeline.sources.tables import TableFinder

SUCCESS = "_SUCCESS"
UNDER_WAY = 0.1
"""A table's day is complete once a later partition has this share of its number of rows.

A smaller partition proves nothing, because it may hold only a few rows with a wrong date.
"""


class Partition(NamedTuple):
    """The raw files of one day, and whether all of them have arrived."""

    name: str
    files: list[RawFile]
    complete: bool

    @property
    def signature(self) -> str:
        """A digest that changes when a file of the day is added, removed or changed."""
        stamps = [(storage.name_of(f.uri), f.size, f.revision or f.modified_ns) for f in self.files]
        return storage.digest(stamps)


def folder_name(name: str) -> str:
    """A form of a day's name that is safe in a path. A digest keeps similar names apart."""
    return f"{re.sub(r'[^A-Za-z0-9=_.-]', '_', name)[-80:]}-{storage.digest(name)[:6]}"


def find_partitions(config: Config, taken: Collection[str] = ()) -> list[Partition]:
    """Returns the partitions in order of name.

    A file belongs to the folder above it that has a `_SUCCESS` marker, or else to its own folder. A
    file that lies directly in the folder that was searched is a partition by itself. A Delta or
    Iceberg table has the partitions that its metadata records.

    `taken` names the partitions that have been trained on. A marker that lands above one of those
    completes its folder's hours, but does not merge them, which would train on some of them again.
    """
    sources, delay = config.data.train, config.daily.delay_minutes
    grouped: dict[str, list[RawFile]] = {}
    marked, tables = set(), TableFinder()
    for source in sources:
        files = find_files([source], "data.train", tables=tables)
        in_tables, plain = [f for f in files if f.in_table], [f for f in files if not f.in_table]
        in_folders = _in_folders(plain, source, len(sources), taken)
        for file, name, done in [*_in_tables(in_tables), *in_folders]:
            grouped.setdefault(name, []).append(file)
            if done:
                marked.add(file.uri)

    def is_done(file: RawFile) -> bool:
        age_minutes = (time.time_ns() - file.modified_ns) / 60e9
        return file.uri in marked or (delay is not None and age_minutes >= delay)

    names = sorted(grouped, key=natural_order)
    return [Partition(name, grouped[name], all(map(is_done, grouped[name]))) for name in names]


def _in_folders(
    files: list[RawFile], source: str, sources: int, taken: Collection[str]
) -> Iterator[tuple[RawFile, str, bool]]:
    """Yields each file, its partition's name, and whether a marker says that it is complete."""
    if not files:
        return
    root = fixed_root(source)
    entries = storage.list_files(root)
    markers = {storage.parent_of(e.uri): e for e in entries if storage.name_of(e.uri) == SUCCESS}
    if sources > 1 or storage.find(source):
        root = storage.parent_of(root)
    depths = {name[:at]: name.count("/") for name in taken for at, c in enumerate(name) if c == "/"}
    for file in files:
        steps = file.uri[len(root) + 1 :].split("/")
        folders = ["/".join(steps[:depth]) for depth in range(1, len(steps))]
        done = next((f for f in folders if storage.join(root, f) in markers), None)
        marked = done or (root in markers and markers[root].modified_ns >= file.modified_ns)
        if done in depths:
            done = folders[: depths[done or ""] + 1][-1]
        yield file, done or (folders or steps)[-1], bool(marked)


def _in_tables(files: list[RawFile]) -> Iterator[tuple[RawFile, str, bool]]:
    """Yields each file of a table, its partition's name, and whether that partition is complete.

    A table has no markers and may fill a day in many commits, so a day is complete only once a
    later day is under way.
    """
    named = [(file, file.in_table) for file in files if file.in_table]
    sizes: Counter[str] = Counter()
    for _, logged in named:
        sizes[logged.partition] += logged.rows
    complete, largest_later = set(), 0
    # With several partition columns, a later name need not be a later day.
    days = (name for name in sizes if "/" not in name and not name.endswith((HIVE_NULL, "=null")))
    for day in sorted(days, key=natural_order, reverse=True):
        if largest_later >= UNDER_WAY * sizes[day]:
            complete.add(day)
        largest_later = max(largest_later, sizes[day])
    for file, logged in named:
        if not logged.partition:
            raise UserError(
                f"{logged.table} has no partitions, so its days cannot be told apart once it is "
                "compacted. `daily` needs a table that is partitioned by day."
            )
        yield file, logged.partition, logged.partition in complete
