"""Picks the encoded rows that are neither bad nor excluded by `data.where`."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

KEPT = "kept"
"""With `data.where`, encoded rows have this column, which says whether the row meets it."""


def usable_rows(table: pa.Table, bad: Collection[int]) -> pa.Table:
    """Returns encoded rows without the bad ones, and without those that `data.where` excludes."""
    if not bad and KEPT not in table.column_names:
        return table
    usable = is_usable(table, bad)
    return (table.drop_columns(KEPT) if KEPT in table.column_names else table).filter(usable)


def is_usable(table: pa.Table, bad: Collection[int]) -> np.ndarray:
    usable = np.ones(len(table), bool)
    usable[list(bad)] = False
    return usable & table[KEPT].to_numpy() if KEPT in table.column_names else usable
