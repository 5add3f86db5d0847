"""Estimates, for each table whose ids come and go, what share of its ids will be new in serving.

A model must rank tomorrow's articles by their other features. It learns to only if training takes
as large a share of the table's lookups for unseen ids.
"""

import numpy as np

from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.preprocessing.counts import Counts
from clickrank.pipeline.preprocessing.fields import Fields
from clickrank.pipeline.preprocessing.split import Split

LEAST_NEW, MOST_NEW = 0.1, 0.9
FEWEST_ROWS, HELD_OUT_SAMPLE_ROWS = 2000, 5000
AGE_SAMPLE_ROWS, NEW_FOR_MINUTES = 200_000, 2 * 24 * 60
MICROSECONDS_A_MINUTE = 60e6


def by_age(fields: Fields, train: Split) -> dict[str, float]:
    """For the tables whose ids have a counter: the share of the latest rows whose id is new.

    A model is served up to two days after its last training row, so an id is new for that long.
    """
    shares = {}
    for table, age in fields.ages.items():
        name = Column(kind="number", source=age).name
        sample = train.sample(AGE_SAMPLE_ROWS, ["time", name])
        moments, ages = sample["time"].to_numpy(), sample[name].to_numpy()
        latest = np.nan_to_num(ages[moments >= np.quantile(moments, 2 / 3, method="lower")])
        # In a short log every id would look new, so the limit is at most a third of its length.
        length = max(latest.max(), np.ptp(moments) / MICROSECONDS_A_MINUTE)
        new = np.mean(latest < min(NEW_FOR_MINUTES, length / 3))
        shares[table] = min(float(new), MOST_NEW)
    return shares


def in_held_out(fields: Fields, counts: Counts, valid: Split) -> dict[str, float]:
    """For any table: the share of the validation rows' ids that training lacks, beyond chance.

    By chance, about as many are unseen as occur just once in training (Good, 1953).

    The key of a history is left out. A history identifies its user, so a model that was denied the
    id would learn each user's history by heart, and would then misjudge new users by theirs.
    """
    with_history = {
        table for h in fields.histories for table in fields.features.tables_of(h.by or [])
    }
    sample = valid.sample(HELD_OUT_SAMPLE_ROWS, fields.id_columns)
    held: dict[str, list[np.ndarray]] = {field.table: [] for field in fields.tallied}
    for field, bags in zip(fields.tallied, fields.bags(sample), strict=True):
        held[field.table].append(bags.hashes)
    shares = {}
    for table, pieces in held.items():
        hashes, (count, ids) = np.sort(np.concatenate(pieces)), counts.spectrum(table)
        if len(hashes) and len(count) and table not in with_history:
            known = sum(_found(hashes, counted.hashes) for counted in counts.ranges(table))
            shares[table] = 1 - known / len(hashes) - ids[count == 1].sum() / (count @ ids)
    return {name: min(float(new), MOST_NEW) for name, new in shares.items() if new >= LEAST_NEW}


def _found(hashes: np.ndarray, known: np.ndarray) -> int:
    return int((np.searchsorted(known, hashes, "right") - np.searchsorted(known, hashes)).sum())
