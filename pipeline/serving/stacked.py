"""Encoded rows as scoring holds them, with the single ids and the numbers in a matrix each.

Any work that Python does for each column takes longer than the network takes for a row. Stacked
like this, a model with 40 columns needs no more calls than a model with two.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickrank.pipeline.encoding import shared
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.preprocessing.fields import Fields

ROWS_AT_ONCE, IDS_A_SLICE = 1 << 15, 1 << 20


class Stacking:
    """Says which row of which matrix each prepared column is, for one model.

    An encoder adds the columns that are no features, such as the keys of counters.
    """

    def __init__(self, fields: Fields, encoder: Encoder | None = None) -> None:
        columns = list(map(column_of, fields.all_features))
        columns += encoder.columns + encoder.extras if encoder else []
        ids, numbers = (
            dict.fromkeys(column.name for column in columns if column.kind == kind)
            for kind in ("id", "number")
        )
        self.ids = {name: place for place, name in enumerate(ids)}
        self.numbers = {name: place for place, name in enumerate(numbers)}

    def places_of_numbers(self, columns: Iterable[str]) -> np.ndarray:
        return np.array([self.numbers[name] for name in columns], int)

    def of(self, table: pa.Table) -> "StackedRows":
        (rows := StackedRows(self, len(table))).put(table)
        return rows

    def slices(self, rows: "pa.Table | StackedRows") -> Iterator["StackedRows"]:
        """Looking ids up takes several times their size, which matters where lists are long."""
        if isinstance(rows, StackedRows):
            if sum(c.get_total_buffer_size() for c in rows.others.values()) <= 8 * IDS_A_SLICE:
                return iter([rows])
            rows = rows.table([*self.ids, *self.numbers, *rows.others])
        if not len(rows):
            return iter([])
        lists = (column for column in rows.columns if pa.types.is_list(column.type))
        sizes = np.full(len(rows), max(rows.num_columns, IDS_A_SLICE // ROWS_AT_ONCE))
        sizes += sum(pc.list_value_length(column).to_numpy() for column in lists)
        return (self.of(rows[run]) for run in shared.runs(sizes, IDS_A_SLICE))


class StackedRows:
    """Some encoded rows. Whoever makes them must fill in every column that the model reads."""

    def __init__(self, stacking: Stacking, rows: int) -> None:
        self.stacking = stacking
        self.ids = np.empty((len(stacking.ids), rows), np.int64)
        self.numbers = np.empty((len(stacking.numbers), rows), np.float32)
        self.others: dict[str, pa.ChunkedArray] = {}
        """Lists, vectors and times. One whose cells the rows share may be an Arrow dictionary."""

    def __len__(self) -> int:
        return self.ids.shape[1]

    def _stacked(self, name: str) -> np.ndarray | None:
        if name in self.stacking.ids:
            return self.ids[self.stacking.ids[name]]
        return self.numbers[self.stacking.numbers[name]] if name in self.stacking.numbers else None

    def put(self, table: pa.Table) -> None:
        """Takes over the columns of a table of the same rows."""
        for name, column in zip(table.column_names, table.columns, strict=True):
            if (into := self._stacked(name)) is None:
                self.others[name] = column
            else:
                into[:] = column.to_numpy()

    def table(self, names: Iterable[str]) -> pa.Table:
        found = {name: self._stacked(name) for name in names}
        return pa.table({n: self.others[n] if own is None else own for n, own in found.items()})


def unshared(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column with a cell of its own for each row."""
    is_shared = pa.types.is_dictionary(column.type)
    return pa.chunked_array([column.combine_chunks().dictionary_decode()]) if is_shared else column
