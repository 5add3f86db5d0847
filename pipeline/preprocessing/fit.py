"""Fits the number statistics and the id map on the training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from clickrank.pipeline import large_files, progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.config.features import FeatureSettings, TableOptions
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing import id_map, turnover
from clickrank.pipeline.preprocessing.counts import Counts
from clickrank.pipeline.preprocessing.fields import Fields, id_fields
from clickrank.pipeline.preprocessing.fitted import Fitted, fitted_uri, promotions_uri, slots_uri
from clickrank.pipeline.preprocessing.id_map import SLOT, TableMap
from clickrank.pipeline.preprocessing.id_search import own_rows
from clickrank.pipeline.preprocessing.outcomes import fit_links, fit_positions
from clickrank.pipeline.preprocessing.scaling import fit_scalings, fit_vector
from clickrank.pipeline.preprocessing.split import Split

RARE_IDS_A_SHARED_ROW = 1000
STAND_INS_AN_EPOCH = 64
"""A table's shared rows should get at least this many lookups in an epoch.

Unseen ids are scored with the shared rows, so those must be trained. Where too few ids are rare,
training makes up the difference with stand-ins: lookups of known ids that it treats as unseen.
"""
MOST_STAND_INS = 0.01
"""Stand-ins never take more than this share of a table's lookups, unless its ids come and go."""


def fit(
    features: FeatureSettings,
    data: DataSettings,
    train: Split,
    folder: str,
    cluster: Cluster,
    valid: Split | None = None,
) -> Fitted:
    """Fits on the training split and stores the result, or loads an equal fit from before.

    Of the validation rows it reads only how many of their ids are new. See `turnover`.
    """
    links = fit_links(data, train)
    valid = valid if valid and valid.rows >= turnover.FEWEST_ROWS else None
    # These are added only where set, so that the fits that format 1 stored are still found.
    key = storage.digest(
        features,
        train.identity,
        *filter(None, [links, data.position, train.counted, valid and valid.identity]),
    )
    if stored := storage.load(fitted_uri(folder, key), Fitted):
        return stored
    fields = fit_fields(features, train, cluster)
    outcomes = {"links": links, "positions": fit_positions(data, train)}
    counts, new = Counts(fields, [train], cluster), turnover.by_age(fields, train)
    new = turnover.in_held_out(fields, counts, valid) | new if valid else new
    return _fit_ids(key, fields, outcomes, counts, new, folder, None)


def fit_fields(features: FeatureSettings, train: Split, cluster: Cluster) -> Fields:
    cluster.expect(train.rows * len(features.names))
    return Fields(
        features=features.flat,
        scalings=fit_scalings(features.flat.dense, train, cluster),
        vectors=[fit_vector(feature, train) for feature in features.vectors],
        counted={name: c.stem for c in features.counters for name in c.outputs},
        histories=features.histories,
        ages={table: c.age for c in features.counters for table in features.tables_of(c.by)},
    )


def refit(previous: Fitted, recent: Sequence[Split], folder: str, cluster: Cluster) -> Fitted:
    """Fits a new id map on recent rows, for a model that continues from `previous`.

    The number statistics and links stay as `previous` has them. In each table that it lists, an id
    that still has a row of its own keeps the same one, so that the trained weights keep their
    meaning.
    """
    key = storage.digest(previous, [split.identity for split in recent], *recent[-1].counted)
    if stored := storage.load(fitted_uri(folder, key), Fitted):
        return stored
    known = (previous, id_map.fetch_slots(slots_uri(folder, previous.key), previous.slots))
    fields, outcomes = previous.fields, {"links": previous.links, "positions": previous.positions}
    counts, new = Counts(fields, recent, cluster), turnover.by_age(fields, recent[-1])
    return _fit_ids(key, fields, outcomes, counts, new, folder, known)


def table_options(features: FeatureSettings) -> dict[str, TableOptions]:
    """Merges the options of the features that share each table, and refuses any that conflict."""
    tables: dict[str, TableOptions] = {}
    for field in id_fields(features):
        options = tables.setdefault(field.table, TableOptions())
        for key in TableOptions.model_fields:
            if (value := getattr(field.options, key)) is not None:
                if getattr(options, key) not in (None, value):
                    raise UserError(f"The features of table {field.table!r} differ in {key}.")
                setattr(options, key, value)
    return tables


def _fit_ids(
    key: str,
    fields: Fields,
    outcomes: dict[str, Any],
    counts: Counts,
    new_shares: dict[str, float],
    folder: str,
    known: tuple[Fitted, np.ndarray] | None,
) -> Fitted:
    features = fields.features
    builders = [
        _TableBuilder(
            name,
            counts,
            options.min_count or features.min_count or 1,
            0 if options.hash_size else options.max_ids or features.max_ids,
            options.hash_size,
            new_shares.get(name, 0),
            (known[0].tables[name], known[1]) if known and name in known[0].tables else None,
        )
        for name, options in table_options(features).items()
    ]
    tables: dict[str, TableMap] = {}
    written, checksum = 0, xxhash.xxh3_128()

    def all_slots() -> Iterator[np.ndarray]:
        nonlocal written
        for builder in builders:
            tables[builder.name] = table = builder.describe(first_slot=written)
            for slots in id_map.slots_of(builder.entries(table), table.homes):
                written += len(slots)
                checksum.update((raw := slots.view(np.uint8)).data)
                yield raw

    large_files.write(slots_uri(folder, key), all_slots())
    for index, builder in enumerate(builders if known else []):
        storage.write(promotions_uri(folder, key, index), builder.promotions)
    fitted = Fitted(
        key=key,
        follows=known and known[0].key,
        fields=fields,
        **outcomes,
        tables=tables,
        slots=written,
        checksum=checksum.hexdigest(),
        seen_missing=sorted(counts.seen_missing.union((known and known[0].seen_missing) or ())),
    )
    storage.save(fitted_uri(folder, key), fitted)
    own, distinct = (sum(getattr(t, n) for t in tables.values()) for n in ("own_rows", "distinct"))
    progress.say(f"Fitted the id map: {own:,} of {distinct:,} ids have a row of their own")
    return fitted


@dataclass
class _TableBuilder:
    """Chooses which ids of one table get a row of their own, and assigns those rows.

    The most frequent ids that reach `min_count` are chosen, up to `max_ids` of them. The count
    threshold comes from the spectrum alone, and each later pass reads the counts one hash range at
    a time, so they are never all in memory. In a refit, `known` is the table's earlier map and
    slots.
    """

    name: str
    counts: Counts
    min_count: int
    max_ids: int
    hash_size: int | None
    new_share: float
    known: tuple[TableMap, np.ndarray] | None

    def __post_init__(self) -> None:
        self.promotions: list[np.ndarray] = []
        """Pairs of int32: a row given to a new id, and the shared row whose weights it starts from.
        """
        self.spectrum = count, ids = self.counts.spectrum(self.name)
        fits = np.cumsum(ids[::-1])[::-1] <= self.max_ids
        too_common = int(count[~fits].max(initial=0))
        self.threshold = max(self.min_count, too_common + 1)
        self.tie = too_common if too_common >= self.min_count else -1
        self.room = self.max_ids - int(ids[count >= self.threshold].sum())

    def _chosen(self) -> Iterator[np.ndarray]:
        """Yields the ids that get a row of their own, by range. One with no row yet has row -1."""
        room = self.room
        for hashes, counts in self.counts.ranges(self.name) if self.max_ids else ():
            own = counts >= self.threshold
            rows = np.full(len(hashes), -1, np.int32)
            if self.known:
                rows = own_rows(hashes, *self.known)
            # Any room left goes to ids tied just below the threshold, or that have a row already.
            extra = np.flatnonzero(~own & ((counts == self.tie) | (rows >= 0)))[:room]
            own[extra], room = True, room - len(extra)
            entries = np.empty(own.sum(), SLOT)
            entries["key"], entries["row"], entries["count"] = hashes[own], rows[own], counts[own]
            yield entries

    def describe(self, first_slot: int) -> TableMap:
        count, ids = self.spectrum
        distinct, lookups = int(ids.sum()), int((count * ids).sum())
        own = covered = 0
        for entries in self._chosen():
            own, covered = own + len(entries), covered + int(entries["count"].sum(dtype=float))
        rare = max(lookups - covered, 0)
        if self.known:
            shared = self.known[0].shared_rows
        else:
            enough = min((distinct - own) // RARE_IDS_A_SHARED_ROW, self.max_ids // 8)
            shared = self.hash_size or max(enough, 1)
        stand_ins = min(max(STAND_INS_AN_EPOCH - rare, 0), MOST_STAND_INS * lookups) if own else 0
        stand_ins = max(stand_ins, self.new_share * lookups if own else 0)
        return TableMap(
            rows=max(shared + own, self.known[0].rows if self.known else 0),
            shared_rows=shared,
            own_rows=own,
            shared_count=max((rare + stand_ins) / min(shared, max(distinct - own, 1)), 1),
            stand_in_rate=stand_ins / max(lookups, 1),
            first_slot=first_slot,
            homes=id_map.homes_for(own),
            distinct=distinct,
            lookups=lookups,
            coverage=min(covered / max(lookups, 1), 1),
        )

    def entries(self, table: TableMap) -> Iterator[np.ndarray]:
        """Yields the chosen ids with their rows, giving a free row to each id that has none.

        Rows are given out in order of hash, not of frequency, so row-wise shards are evenly loaded.
        """
        free = np.ones(table.rows, bool)
        free[: table.shared_rows] = False
        for entries in self._chosen() if self.known else ():
            free[entries["row"][entries["row"] >= 0]] = False
        unused = np.arange(table.rows, dtype=np.int32)[free]
        for entries in self._chosen():
            new = entries["row"] < 0
            rows, unused = np.split(unused, [new.sum()])
            entries["row"][new] = rows
            if self.known:
                shared = id_map.shared_row_of(entries["key"][new], np.uint64(table.shared_rows))
                self.promotions.append(np.column_stack([rows, shared]).astype("<i4"))
            yield entries
