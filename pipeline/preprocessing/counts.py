"""Counts the training ids exactly, by hash range, so that no process holds all the counts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from clickrank.pipeline import progress
from clickrank.pipeline.cluster import MOST_HELD_BYTES, Cluster
from clickrank.pipeline.preprocessing.fields import Fields, is_missing
from clickrank.pipeline.preprocessing.split import Block, Split, read_blocks

IDS_A_RANGE = 16_000_000
MOST_RANGES = 256
HELD_IDS = 16_000_000
"""A task reduces the ids that it has read to counts once it holds this many, to bound its memory.
"""
BYTES_AN_ID = 16


class Counted(NamedTuple):
    """Distinct hashes in rising order, and how often each was seen."""

    hashes: np.ndarray
    counts: np.ndarray


class Counts:
    """How often each id occurs in the given splits, for every embedding table.

    A large log has more distinct ids than one process can hold. So each task counts some blocks and
    cuts its counts into ranges of the hash, and a second round of tasks merges one range each. On
    Ray, the merged counts stay in the object store until `ranges` asks for them, one range at a
    time. An aggregated row counts once for each of its impressions.
    """

    def __init__(self, fields: Fields, splits: Sequence[Split], cluster: Cluster) -> None:
        self._cluster = cluster
        cells = sum(split.rows for split in splits) * len(fields.tallied)
        blocks = sum(len(split.blocks) for split in splits)
        # A block's size is capped, so its number also bounds the ids of a log with long lists.
        sparse = (f for f in fields.features.sparse if f.name not in fields.history_names)
        lists = any(feature.multi_valued for feature in sparse)
        ids = max(cells, min(blocks * 500_000, cells * 100) * lists)
        cluster.expect(ids * BYTES_AN_ID)
        ranges = int(np.clip(-(-ids // IDS_A_RANGE), 2, MOST_RANGES))
        tasks = [(own, ranges, split.aggregated) for split in splits for own in split.tasks()]
        pieces = []
        if ids * BYTES_AN_ID >= MOST_HELD_BYTES and not cluster.on_ray:
            # Most ids repeat, and the first task shows how much room their counts will take.
            pieces.append(_count(fields, *tasks.pop(0)))
            distinct = sum(len(c.hashes) for own in pieces[0][:-1] for c in own.values())
            cluster.expect(0, held_bytes=distinct * BYTES_AN_ID * (len(tasks) + 1))
            pieces = [list(map(cluster.share, pieces[0]))]
        shared = cluster.share(fields)
        tables = list(dict.fromkeys(field.table for field in fields.tallied))
        pieces += [cluster.submit(_count, shared, *task, results=ranges + 1) for task in tasks]
        merged = [
            cluster.submit(
                _merge_range, *(piece[index] for piece in pieces), results=1 + len(tables)
            )
            for index in range(ranges)
        ]
        missing = [piece[-1] for piece in pieces]
        del pieces  # lets Ray free them as soon as they are merged
        # Each table is a separate result, so that taking one does not fetch all the others.
        self._ranges = {
            name: [results[i] for results in merged] for i, name in enumerate(tables, 1)
        }
        self._spectra = []
        with progress.bar("Counting ids", ranges) as update:
            for spectrum, *_ in merged:
                self._spectra.append(cluster.get(spectrum))
                update(len(self._spectra))
        names = set().union(*map(cluster.get, missing))
        self.seen_missing = {f for f, column in fields.column_names.items() if column in names}
        """The features that are missing in any row, which the same pass finds."""

    def spectrum(self, table: str) -> Counted:
        """Returns each count that occurs (in the place of `hashes`), and how many ids have it.

        That is enough to choose a count threshold without fetching any ids.
        """
        return merge([spectrum[table] for spectrum in self._spectra])

    def ranges(self, table: str) -> Iterator[Counted]:
        """Yields the table's counts one hash range at a time, in rising order of hash."""
        return (self._cluster.get(handle) for handle in self._ranges[table])


def merge(many: Sequence[Counted]) -> Counted:
    """Joins several sets of counts, adding up the counts of equal hashes."""
    if len(many) == 1:
        return many[0]
    hashes = np.concatenate([counted.hashes for counted in many])
    order = np.argsort(hashes, kind="stable")  # this kind merges runs that are sorted already
    hashes, counts = hashes[order], np.concatenate([counted.counts for counted in many])[order]
    firsts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]])[: len(hashes)])
    return Counted(hashes[firsts], np.add.reduceat(counts, firsts))


def _count(fields: Fields, blocks: list[Block], ranges: int, aggregated: bool) -> list[Any]:
    """Counts the ids in the blocks.

    Returns every table's counts for each hash range, and then the columns with a missing value.
    """
    held: dict[str, list[np.ndarray]] = {field.table: [] for field in fields.tallied}
    counted: dict[str, list[Counted]] = {table: [] for table in held}
    repeats: dict[str, list[np.ndarray]] = {table: [] for table in held}
    # A history is empty at first, and is too long to read only to learn that.
    named = fields.column_names.items()
    watched = {column for name, column in named if name not in fields.history_names}
    missing = {fields.column_names[name] for name in fields.history_names}
    held_ids, columns = 0, [*fields.id_columns, *sorted(watched)] + ["out_of"] * aggregated
    for left, table in enumerate(read_blocks(blocks, columns), 1 - len(blocks)):
        missing |= {name for name in watched - missing if is_missing(table[name]).any()}
        for field, bags in zip(fields.tallied, fields.bags(table), strict=True):
            held[field.table].append(bags.hashes)
            held_ids += len(bags.hashes)
            if aggregated:
                repeats[field.table].append(table["out_of"].to_numpy().repeat(bags.sizes()))
        if held_ids >= HELD_IDS or not left:
            for name, arrays in held.items():
                counted[name].append(_reduced(np.concatenate(arrays), repeats[name]))
                arrays.clear()
                repeats[name].clear()
            held_ids = 0
    bounds = np.array([2**64 * index // ranges for index in range(1, ranges)], np.uint64)
    by_range: list[dict[str, Counted]] = [{} for _ in range(ranges)]
    for name in held:
        whole = merge(counted.pop(name))
        cuts = np.searchsorted(whole.hashes, bounds)
        for into, *arrays in zip(by_range, *(np.split(a, cuts) for a in whole), strict=True):
            into[name] = Counted(*arrays)
    return [*by_range, missing]


def _reduced(hashes: np.ndarray, repeats: list[np.ndarray]) -> Counted:
    if not repeats:
        return Counted(*np.unique(hashes, return_counts=True))
    distinct, places = np.unique(hashes, return_inverse=True)
    return Counted(distinct, np.bincount(places, np.concatenate(repeats)).astype(int).clip(1))


def _merge_range(*pieces: dict[str, Counted]) -> list[Any]:
    """Merges one hash range. Returns all the tables' spectra, followed by each table's counts."""
    merged = {name: merge([piece[name] for piece in pieces]) for name in pieces[0]}
    spectra = {n: Counted(*np.unique(c.counts, return_counts=True)) for n, c in merged.items()}
    return [spectra, *merged.values()]
