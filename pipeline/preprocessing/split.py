"""Defines a split as rules that select rows of the prepared parts, and reads those rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise, repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field, model_validator

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.encoding.hashing import GOLDEN, mix
from clickrank.pipeline.encoding.ids import MISSING, group_hashes
from clickrank.pipeline.preprocessing.manifest import ROW_HASH, Part
from clickrank.pipeline.preprocessing.part_file import Fetched, PartFile, RowGroup, fetched_ahead
from clickrank.pipeline.preprocessing.targets import LabelTotals, Targets, has_event

LOWEST, HIGHEST = -(2**63), 2**63 - 1
SAMPLED_RUNS = 8
REQUESTS_AHEAD = 8
UNIT = 2**53
"""In a split by fraction, each row has a position from 0 up to this number."""


class Rule(BaseModel):
    """Selects the rows whose position is at least `low` and below `high`.

    `by` says what a row's position is: its number in the segment, its time, or, for a split by
    fraction, a number that is spread evenly below `UNIT`. Nothing here draws a random number, so
    every reader selects the same rows without a list of them being stored.
    """

    by: Literal["order", "fraction", "time"] = "order"
    low: int = LOWEST
    high: int = HIGHEST
    stride: int = 1
    """In a split by fraction, only every `stride`-th block has held-out rows.

    The rows of the other blocks all take the last position, which belongs to training. Validation
    then has few blocks to read.
    """
    keep_negatives: float = 1.0
    # A checkpoint identifies its rows by a digest of their rule. Format 1 lacked the fields
    # below, so they are left out of the JSON when unset, which keeps its digests valid.
    common: list[int] | None = Field(default=None, exclude_if=lambda value: value is None)
    """If set, a split by fraction places rows by their hash, so that copies stay on one side.

    The rows whose hashes are listed here are the exception, and are placed as usual.
    """
    without: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """The name of a file in the prepared folder that lists the hashes of rows to leave out."""
    together: list[str] = Field(default=[], exclude_if=lambda value: not value)
    """If set, a split by fraction places rows by these columns, which identify their request."""
    events: list[str] = Field(default=["label"], exclude_if=lambda value: value == ["label"])
    """Downsampling keeps every row in which one of these labels happened."""


class Segment(BaseModel):
    """A sequence of parts, and the rule that selects rows from them."""

    parts: list[Part]
    rule: Rule = Rule()


class Block(NamedTuple):
    """One Parquet row group, which is the unit of reading, with the rule that selects its rows.

    It carries all that a task needs to read it, so tasks need no manifest.
    """

    uri: str
    group: int
    key: int
    """The number of the block's first row within its segment."""
    rows: int
    rule: Rule
    drawn: bool
    """Whether a split by fraction draws held-out rows from this block. See `Rule.stride`."""
    groups: int
    """How many blocks its part has."""
    counted: str | None = None
    """The file with the part's counters and histories, if it has any."""

    def in_file(self, uri: str) -> RowGroup:
        return RowGroup(uri, self.group, self.groups)

    @property
    def needs(self) -> list[str]:
        """The columns that `keeps` reads."""
        rule = self.rule
        needed = {"time": rule.by == "time"} | dict.fromkeys(rule.together, True)
        needed |= dict.fromkeys(rule.events, rule.keep_negatives < 1)
        needed[ROW_HASH] = rule.common is not None or rule.without is not None
        return [name for name, is_needed in needed.items() if is_needed]

    def keeps(self, table: pa.Table) -> np.ndarray:
        """Returns a mask of the block's rows that the rule selects."""
        rule, keys = self.rule, np.arange(self.key, self.key + self.rows)
        if rule.by == "fraction":
            # Multiples of the golden ratio fill any interval evenly, so shares are exact.
            spread = ((keys.view(np.uint64) + np.uint64(1)) * GOLDEN) >> np.uint64(11)
            position = spread.view(np.int64) if self.drawn else np.full(self.rows, UNIT - 1)
            if rule.common is not None:
                hashes = table[ROW_HASH].to_numpy()
                position = np.where(np.isin(hashes, rule.common), position, hashes % UNIT)
            if rule.together:
                requests = group_hashes([table[name].to_numpy() for name in rule.together])
                position = np.where(requests == MISSING, position, requests % UNIT)
        else:
            position = table["time"].to_numpy() if rule.by == "time" else keys
        kept = (position >= rule.low) & (position < rule.high)
        if rule.without:
            hashes = table[ROW_HASH].to_numpy()
            left_out = _left_out(storage.join(storage.parent_of(self.uri), rule.without))
            kept &= np.searchsorted(left_out, hashes) == np.searchsorted(left_out, hashes, "right")
        if rule.keep_negatives < 1:
            lucky = (
                mix(keys.view(np.uint64) + GOLDEN) >> np.uint64(11)
            ) < rule.keep_negatives * UNIT
            kept &= lucky | has_event(table, rule.events)
        return kept


@lru_cache(maxsize=4)
def _left_out(uri: str) -> np.ndarray:
    """Reads the sorted hashes to leave out. Caching is safe because the name is their hash."""
    return np.frombuffer(storage.read(uri), "<i8")


def blocks_of(folder: str, segments: Sequence[Segment]) -> list[Block]:
    blocks: list[Block] = []
    for segment in segments:
        key, first = 0, len(blocks)
        for part in segment.parts:
            uri = storage.join(folder, part.name)
            counted = part.counted and storage.join(folder, part.counted)
            starts = range(0, part.rows, part.block_rows)
            for group, start in enumerate(starts):
                rows = min(part.block_rows, part.rows - start)
                drawn = (len(blocks) - first) % segment.rule.stride == 0
                blocks.append(
                    Block(uri, group, key + start, rows, segment.rule, drawn, len(starts), counted)
                )
            key += part.rows
    return blocks


Fetches = Iterable[tuple[Future[Fetched] | None, Future[Fetched] | None]]
"""For each block, the bytes of its part and of its counters. Local files are not fetched."""


def fetch_blocks(blocks: Sequence[Block], columns: Sequence[str], requests: int) -> Fetches:
    """Asks an object store for the blocks in order, so many requests ahead of their use."""
    if not blocks or not storage.is_remote(blocks[0].uri):
        return repeat((None, None), len(blocks))
    rules = {id(block.rule): block for block in blocks}
    names = [*columns, *(name for block in rules.values() for name in block.needs)]
    own = fetched_ahead((block.in_file(block.uri) for block in blocks), names, requests)
    beside = fetched_ahead((b.in_file(b.counted) for b in blocks if b.counted), names, requests)
    return ((next(own), next(beside) if block.counted else None) for block in blocks)


def read_blocks(
    blocks: Sequence[Block], columns: Sequence[str], fetches: Fetches | None = None
) -> Iterator[pa.Table]:
    """Yields a table of the selected rows for each block."""
    fetches = fetch_blocks(blocks, columns, REQUESTS_AHEAD) if fetches is None else fetches
    pairs = zip(blocks, fetches, strict=True)
    for (uri, counted, fetched), run in groupby(pairs, lambda p: (p[0].uri, p[0].counted, p[1])):
        with ExitStack() as exits:
            own = beside = None
            part, counters = (future.result() if future else None for future in fetched)
            for block, _ in run:
                own = own or exits.enter_context(PartFile(block.in_file(uri), part))
                names = list(dict.fromkeys([*columns, *block.needs]))
                others = [name for name in names if name not in own.names] if counted else []
                table = own.read(block.group, [name for name in names if name not in others])
                if counted and others:
                    group = block.in_file(counted)
                    beside = beside or exits.enter_context(PartFile(group, counters))
                    table = side_by_side(table, beside.read(block.group, others))
                kept = block.keeps(table)
                yield table if kept.all() else table.take(np.flatnonzero(kept))


def side_by_side(left: pa.Table, right: pa.Table) -> pa.Table:
    """Joins two tables of the same rows. The right one's columns replace any of the same name."""
    return pa.table({name: table[name] for table in (left, right) for name in table.column_names})


class Split(BaseModel):
    """The training, validation or test rows, as segments of prepared parts and their totals.

    No rows are copied to make a split: its rules are applied on reading, so one set of prepared
    files serves any way of splitting them. The selected rows of each block are counted beforehand,
    which lets a reader go straight to any range of the split's rows.
    """

    folder: str
    segments: list[Segment]
    counts: list[int]
    """The number of selected rows in each block."""
    clicks: int
    """How often the main label happened or, if it is a number, in how many rows it is not 0."""
    weight: float
    """The sum of the rows' weights, each times its impressions if the main label is aggregated."""
    impressions: int
    """How many impressions the rows stand for. Unless they are aggregated, each is one."""
    totals: list[LabelTotals]
    """For each label."""
    reweighted: float = 1.0
    """The `keep_negatives` that the rows' weights make up for. With one plain label the loss shifts
    its logit instead, which is less noisy but is exact only for the label that chose the rows."""
    sampled_out: int = 0
    """The number of rows that downsampling removed."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 had one plain label, and gave only its sum, as `clicked_weight`."""
        if not isinstance(stored, dict) or "totals" in stored:
            return stored
        clicked = stored["clicked_weight"]
        totals = LabelTotals(weight=stored["weight"], sum=clicked, squares=clicked)
        return {**stored, "totals": [totals], "impressions": sum(stored["counts"])}

    def targets(self, data: DataSettings) -> Targets:
        """Says what each of this split's rows counts as."""
        plain = Targets.of(data).model_copy(update={"keep_negatives": self.reweighted})
        return plain.with_totals(self.totals)

    @cached_property
    def blocks(self) -> list[Block]:
        return blocks_of(self.folder, self.segments)

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.counts)]

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def aggregated(self) -> bool:
        return self.impressions != self.rows

    @property
    def counted(self) -> list[str]:
        """The files with the rows' counters and histories."""
        return [part.counted for s in self.segments for part in s.parts if part.counted]

    @property
    def identity(self) -> str:
        """A digest of the rules and the parts' content, which does not depend on their folder."""
        described = [
            (segment.rule, [(part.content, part.block_rows) for part in segment.parts])
            for segment in self.segments
        ]
        return storage.digest(described)

    def cover(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Finds the split's rows from `start` up to `stop`, as spans for `read`.

        A span is (block index, first, stop), counted among that block's selected rows.
        """
        first = bisect_right(self.starts, start) - 1
        last = bisect_left(self.starts, stop)
        bounds = self.starts[first : last + 1]
        spans = (
            (first + i, max(start, low) - low, min(stop, high) - low)
            for i, (low, high) in enumerate(pairwise(bounds))
        )
        return [span for span in spans if span[1] < span[2]]

    def read(
        self, spans: Sequence[tuple[int, int, int]], columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        tables = read_blocks([self.blocks[block] for block, _, _ in spans], columns)
        for table, (_, first, stop) in zip(tables, spans, strict=True):
            yield table.slice(first, stop - first)

    def sample(self, rows: int, columns: Sequence[str]) -> pa.Table:
        """Reads about this many rows, in runs that are spread evenly over the split."""
        runs = SAMPLED_RUNS if rows < self.rows else 1
        starts = [self.rows * run // runs for run in range(runs)]
        length = min(-(-rows // runs), self.rows // runs)
        spans = [span for start in starts for span in self.cover(start, start + length)]
        return pa.concat_tables(t.select(columns) for t in self.read(spans, columns))

    def tasks(self) -> list[list[Block]]:
        return in_tasks([b for b, count in zip(self.blocks, self.counts, strict=True) if count])


def in_tasks(blocks: list[Block]) -> list[list[Block]]:
    """Groups consecutive blocks into runs that are each large enough to be worth a task."""
    size = max(64, -(-len(blocks) // 512))
    return [blocks[start : start + size] for start in range(0, len(blocks), size)]
