"""Finds copies of files and of rows, which would let a model be judged on rows that it has seen.

Rows may be equal by chance: a log with few, coarse features is full of such. Those are honest
draws, and are split like any others. Copies show in three ways that chance cannot produce:

- Equal rows always have the same label. By chance, a clicked row's twin is mostly unclicked.
- Too many rows occur exactly k times. If n(k) distinct rows occur k times among independent draws,
  then in expectation n(k)^2 <= (k + 1) / k * n(k - 1) * n(k + 1), whatever their distribution.
- The rows that occur many times are all of the rarer class, which is what oversampling leaves.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from clickrank.pipeline import storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.encoding.hashing import GOLDEN, mix
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.manifest import ROW_HASH, PreparedFile
from clickrank.pipeline.preprocessing.split import Block, Segment, blocks_of, in_tasks, read_blocks

FEWEST_DISTINCT_ROWS, FEWEST_CLICKS = 10, 20
"""A file needs this many distinct rows, or this many rows of each class, to be called a copy.

A file with less variety may equal another by chance.
"""
SAMPLE_ROWS = 250_000
MOST_SAMPLE_ROWS = 4_000_000
"""A sample may grow to this size, so that it holds enough rows of a small held-out split."""
MANY = 0.01
"""Copies are ignored unless they make up at least this share of the rows."""
FEWEST_GROUPS = 20
AGREEMENT = 0.9
"""Labels count as agreeing when this share of the groups of equal rows have one label throughout.

Only groups with a row of the rarer class are counted. Rows that are equal by chance reach this
share only where AUC is about 0.99 or more.
"""
FEW_COPIES, FEWEST_REPEATED_ROWS = 8, 300
"""A row that occurs more than `FEW_COPIES` times needs stronger evidence to count as copied.

It may just be popular, as in a log that has only a few hundred distinct rows.
"""
SPARSE = 0.8
"""In a log where this share of the distinct rows occur once, few rows are equal by chance."""
COMMON_SHARE, FEWEST_COMMON = 0.001, 50


def row_hashes(columns: Iterable[pa.ChunkedArray], rows: int) -> np.ndarray:
    """Hashes each row of the encoded columns.

    The order of a list's items does not change the hash, because the model pools them.
    """
    hashes = np.zeros(rows, np.uint64)
    for column in (chunked.combine_chunks() for chunked in columns):
        is_list = pa.types.is_list(column.type)
        values = (column.flatten() if is_list else column).to_numpy()
        if values.dtype.kind == "f":
            # Equal values must have equal bits, so all NaNs become one NaN and -0.0 becomes 0.0.
            values = np.where(values == values, values + 0, np.nan)
        values = values.view(f"u{values.itemsize}")
        if is_list:
            sums = np.concatenate(
                [np.zeros(1, np.uint64), np.cumsum(mix(values.astype(np.uint64)))]
            )
            values = np.diff(sums[column.offsets.to_numpy() - column.offsets[0].as_py()])
        hashes *= GOLDEN
        hashes += values
    return mix(hashes).view(np.int64)


def refuse_copied_files(files: Iterable[PreparedFile]) -> None:
    """Raises if two files have the same prepared rows. Two names of one file are not copies."""
    first_with: dict[object, str] = {}
    for file in files:
        for key in _signatures(file):
            first = first_with.setdefault(key, file.uri)
            if first != file.uri and storage.identity(first) != storage.identity(file.uri):
                raise UserError(
                    f"{file.uri} is a copy of {first}: they have the same {file.rows:,} rows. A "
                    "model would be judged on rows that it was trained on. Leave one of them out."
                )


def _signatures(file: PreparedFile) -> Iterator[object]:
    """What a copy would share with the file. A small file has a fingerprint, and any file that is
    not in a pack has the contents of its parts."""
    if file.fingerprint:
        yield file.fingerprint
    varied = max((part.distinct_rows or 0 for part in file.parts), default=0)
    if file.parts and not file.packed_in and _is_distinctive(varied, file.clicks, file.rows):
        yield tuple(part.content for part in file.parts)


def _is_distinctive(distinct_rows: int, clicks: int, rows: int) -> bool:
    return distinct_rows >= FEWEST_DISTINCT_ROWS or min(clicks, rows - clicks) >= FEWEST_CLICKS


def fingerprint(hashes: np.ndarray, labels: np.ndarray, clicks: int) -> str | None:
    """A hash of a file's rows, from their hashes and those of their labels."""
    if not _is_distinctive(len(set(hashes[:1000].tolist())), clicks, len(hashes)):
        return None
    return xxhash.xxh3_64_hexdigest(hashes.tobytes() + labels.tobytes())


class DistinctRows(NamedTuple):
    """The groups of equal rows in a sample, with the size and the clicks of each group.

    The sample is drawn by row hash, so a row is in it with all of its copies or not at all. A
    sample by position would separate the copies and make every group look smaller than it is.
    """

    sizes: np.ndarray
    clicks: np.ndarray

    def copied(self, suspects: np.ndarray, cautious: bool = False) -> np.ndarray:
        """Marks the groups among `suspects` that are copies, judging groups of one size together.

        Labels also agree by chance if the features all but decide them. So with `cautious`, which
        is for a finding that may refuse a run, agreement alone counts only in a sparse log.
        """
        mostly_unclicked = 2 * (self.clicks / self.sizes).sum() <= len(self.sizes)
        rare = self.clicks if mostly_unclicked else self.sizes - self.clicks
        sizes, rare = self.sizes[suspects], rare[suspects]
        occurring = np.bincount(self.sizes, minlength=3)
        at_most = np.append(occurring + 3 * np.sqrt(occurring) + 9, 9)

        def alike(classes: np.ndarray) -> list[np.ndarray]:
            """For each group, counts the groups that have the same value in `classes`.

            The three counts are of all such groups, of those with only the rarer label, and of
            those with at least one row of the rarer label.
            """
            return [np.bincount(classes, w)[classes] for w in (None, rare == sizes, rare > 0)]

        count, agreeing, with_rare = alike(sizes)
        agree, small = agreeing >= AGREEMENT * with_rare, sizes <= FEW_COPIES
        by_chance = np.sqrt((sizes + 1) / sizes * at_most[sizes - 1] * at_most[sizes + 1])
        by_count = agree & (count > 1.5 * by_chance) & (small | (count >= FEWEST_REPEATED_ROWS))
        by_labels = small & agree & (agreeing >= FEWEST_GROUPS)
        if cautious and occurring[1] < SPARSE * len(self.sizes):
            by_labels[:] = False
        # Oversampling repeats the rare class alone, and not always the same number of times.
        count, agreeing, _ = alike(np.log2(sizes).astype(int))
        oversampled = ~small & (agreeing >= np.maximum(FEWEST_GROUPS, AGREEMENT * count))
        found = np.zeros(len(self.sizes), bool)
        found[suspects] = by_count | by_labels | oversampled
        return found


class Copies(NamedTuple):
    """What was found in a set of rows that has many copies."""

    share: float
    """The share of the sampled rows that are copies."""
    common: list[int]
    """The hashes of rows that are far more frequent than any that were copied.

    These are split like ordinary rows. A model gains nothing from seeing one more of them, and
    putting them all on one side of a split would skew that side's metrics.
    """


def within(folder: str, segment: Segment, cluster: Cluster) -> Copies | None:
    """Looks for copies among the segment's own rows. Returns None unless there are many."""
    groups, _ = _sample(folder, [segment], [], cluster)
    return _if_many(
        groups, groups.copied(groups.sizes > 1), groups.sizes, folder, [segment], cluster
    )


def _if_many(
    groups: DistinctRows,
    copied: np.ndarray,
    rows: np.ndarray,
    folder: str,
    segments: Sequence[Segment],
    cluster: Cluster,
) -> Copies | None:
    """Describes the copies, or returns None if they are too few to matter.

    `rows` says how many rows of each group count towards the share of copies.
    """
    if rows[copied].sum() < max(MANY * rows.sum(), 1):
        return None
    # A sample by hash would miss most of the common rows, so this one is by position.
    total = _rows_in(segments)
    step = -(-total // SAMPLE_ROWS)
    tasks = ((blocks, step) for blocks in in_tasks(blocks_of(folder, segments)))
    hashes, counts = np.unique(
        np.concatenate(list(cluster.map(_every_nth, tasks))), return_counts=True
    )
    threshold = max(FEWEST_COMMON, COMMON_SHARE * total, 2 * groups.sizes[copied].max())
    return Copies(rows[copied].sum() / rows.sum(), hashes[counts * step > threshold].tolist())


def _rows_in(segments: Sequence[Segment]) -> int:
    return sum(part.rows for segment in segments for part in segment.parts)


def segment_without_copies(
    folder: str, held_out: Segment, others: Sequence[Segment], cluster: Cluster
) -> Segment:
    """Returns the held-out segment without the rows that are copies of a row in `others`.

    If there are few such rows, or format 1 parts have no row hashes to compare, `held_out` itself
    is returned. Otherwise the hashes to leave out are written to a file, which the new rule names.
    """
    others = [segment for segment in others if all(part.distinct_rows for part in segment.parts)]
    if not others or not all(part.distinct_rows for part in held_out.parts):
        return held_out
    groups, held = _sample(folder, others, [held_out], cluster)
    copied = groups.copied((held > 0) & (held < groups.sizes), cautious=True)
    if (found := _if_many(groups, copied, held, folder, others, cluster)) is None:
        return held_out
    own = np.unique(_hashes(folder, [held_out], 1, cluster)[0])
    candidates = cluster.share(np.setdiff1d(own, found.common))
    tasks = ((blocks, candidates) for blocks in in_tasks(blocks_of(folder, others)))
    shared = np.unique(np.concatenate(list(cluster.map(_among, tasks)))).astype("<i8")
    name = f"_copies/{xxhash.xxh3_64_hexdigest(shared.tobytes())}.bin"
    storage.write(storage.join(folder, name), [shared.tobytes()])
    return held_out.model_copy(update={"rule": held_out.rule.model_copy(update={"without": name})})


def _sample(
    folder: str, segments: Sequence[Segment], held_out: Sequence[Segment], cluster: Cluster
) -> tuple[DistinctRows, np.ndarray]:
    """Samples both sets of rows together. Returns the groups, and the held-out rows in each."""
    rows, held_rows = _rows_in(segments), _rows_in(held_out)
    step = max(-(-(held_rows or rows) // SAMPLE_ROWS), (rows + held_rows) // MOST_SAMPLE_ROWS)
    first, second = (_hashes(folder, side, step, cluster) for side in (segments, held_out))
    hashes, labels = np.hstack([first, second])
    # Sorting bare numbers is several times as fast as sorting indexes, so each row's side and
    # label take the place of the two lowest bits of its hash.
    is_held = np.arange(len(hashes)) >= first.shape[1]
    marked = np.sort((hashes & ~3) | (labels << 1) | is_held)
    hashes, labels, is_held = marked >> 2, (marked >> 1) & 1, marked & 1
    groups = np.cumsum(np.diff(hashes, prepend=hashes[:1]) != 0)
    clicks, held = (np.bincount(groups, marks).astype(int) for marks in (labels, is_held))
    return DistinctRows(np.bincount(groups), clicks), held


def _hashes(folder: str, segments: Sequence[Segment], step: int, cluster: Cluster) -> np.ndarray:
    """Returns the hashes and the labels of the rows whose hash is a multiple of `step`."""
    tasks = ((blocks, step) for blocks in in_tasks(blocks_of(folder, segments)))
    return np.hstack([np.zeros((2, 0), np.int64), *cluster.map(_read_hashes, tasks)])


def _read_hashes(blocks: list[Block], step: int) -> np.ndarray:
    table = pa.concat_tables(
        t.select([ROW_HASH, "label"]) for t in read_blocks(blocks, [ROW_HASH, "label"])
    )
    hashes, labels = (column.to_numpy() for column in table.columns)
    drawn = hashes % step == 0
    # A label that is not 0 or 1 gets one of them by its hash. Copies then still agree, and rows
    # that are equal by chance still often differ.
    bits = mix(labels[drawn].astype(np.float32).view(np.uint32).astype(np.uint64)) % 2 == 1
    return np.vstack([hashes[drawn], (labels[drawn] == 1) | (bits & (labels[drawn] != 0))])


def _every_nth(blocks: list[Block], step: int) -> np.ndarray:
    return _read_hashes(blocks, 1)[0, ::step].copy()


def _among(blocks: list[Block], candidates: np.ndarray) -> np.ndarray:
    return np.intersect1d(_read_hashes(blocks, 1)[0], candidates)
