"""Which tables, fields and labels a model has, and the sizes that follow. It needs no torch."""

from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, model_validator
from pydantic import Field as Constraint

from clickrank.models.links import Link, links_for

PAIRS = "(pairs)"
"""The name of POLY2's field and table."""
NUMBERS = "numbers"
"""The name of the dense group that holds the scaled numbers and their missing flags."""
WIDEST = 1024
"""CUDA changes to a slower kernel past this, and refuses twice as much. Wider tables are cut."""


class Table(BaseModel):
    """An embedding table. A row is an id's vector, then its linear weight for each label, so one
    lookup fetches them all. Several fields may share a table."""

    name: str
    rows: int
    dim: int
    linear: int
    """How many linear weights a row has: one for each label, or none."""

    @property
    def width(self) -> int:
        """How many values a row has, with padding: FBGEMM takes only multiples of 4."""
        return max(4, -(-(self.dim + self.linear) // 4) * 4)

    @property
    def strips(self) -> int:
        """Into how many narrower tables it is cut for FBGEMM."""
        return -(-self.width // WIDEST)


class Field(BaseModel):
    """A bag of ids in each row, whose table rows are summed into one pooled row."""

    name: str
    table: int
    embedded: bool
    """Whether the head reads its pooled vector."""
    linear: bool
    """Whether its linear weight is part of the logit."""
    mean_length: float = 1.0
    """How many ids a bag has on average, for the sharding planner."""
    sequence: str | None = None
    """If set, the field is one position of that list feature, and so has one id at most.

    TorchRec cannot look one table up both pooled and unpooled. With a field for each position, a
    sequence can still share its table with any other feature.
    """
    penalized: bool = True
    """Whether its lookups pay the penalty. A history's do not, since they were never counted."""


class Pairs(BaseModel):
    """POLY2's pairs: which fields they join, their table's size, and how many a row may have."""

    fields: list[tuple[int, int]]
    rows: int
    most: int


class FieldGroup(NamedTuple):
    """Neighbouring fields that are laid out alike.

    The network handles a group as one [batch, field, width] tensor, so that the number of
    operations in a step does not grow with the number of features.
    """

    fields: slice
    size: int
    """How many fields it has."""
    width: int
    dim: int
    """The length of their vectors, or 0 if those are unused."""
    linear_at: int | None
    """The column of their first linear weight, or None if those are unused."""
    sequence: str | None


class Shape(NamedTuple):
    """The names and sizes of what a head will be given and must return, for building its layers."""

    pooled: dict[str, int]
    """The length of each field's pooled vector."""
    dense: dict[str, int]
    """The width of each dense group."""
    sequences: dict[str, tuple[int, int]]
    """Each sequence's `max_length`, and the length of its vectors."""
    labels: list[str]
    """The main label comes first."""

    @property
    def dims(self) -> list[int]:
        return list(self.pooled.values())

    @property
    def numbers(self) -> int:
        return self.dense[NUMBERS]

    @property
    def joined(self) -> int:
        """The width of `Inputs.joined()`."""
        return sum(self.pooled.values()) + sum(self.dense.values())


class Layout(BaseModel):
    """The contract between the loader, the tables and the network.

    It is worked out once, from the config and the fitted id map, and stored in checkpoints and
    bundles. Training and serving both build their batches from it, so they cannot disagree about
    which column is which.
    """

    tables: list[Table]
    fields: list[Field]
    """The features with ids, then the positions of each sequence, then POLY2's pairs."""
    labels: list[str] = Constraint(min_length=1)
    links: dict[str, Link] = {}
    """For each label. Those that are left out are binary."""
    positions: int = 0
    """How many positions the model tells apart, or 0 if it has no part for them."""
    dense: dict[str, int]
    """The width of each dense group in a batch. There is always one named `NUMBERS`."""
    linear_numbers: list[int]
    """Which of the numbers have a linear weight."""
    deep_numbers: list[int]
    """Which of the numbers the head is given."""
    weighted: bool
    """Whether any ids have weights. If so, every id is given one."""
    pairs: Pairs | None = None
    attention: dict[str, str] = {}
    """Maps each history that is attended to, to the field of its candidate."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 had the one dense group, and gave its width as `numbers`."""
        if isinstance(stored, dict) and "dense" not in stored:
            return {**stored, "dense": {NUMBERS: stored.get("numbers")}}
        return stored

    @model_validator(mode="after")
    def _links_each_label(self) -> Self:
        self.links = links_for(self.labels, self.links)
        return self

    @property
    def width(self) -> int:
        """The width of all fields' pooled rows, side by side."""
        return sum(self.tables[field.table].width for field in self.fields)

    @property
    def shape(self) -> Shape:
        return Shape(
            pooled={f.name: self.tables[f.table].dim for f in self.fields if f.embedded},
            dense=self.dense | {NUMBERS: len(self.deep_numbers)},
            sequences={g.sequence: (g.size, g.dim) for g in self.groups if g.sequence},
            labels=self.labels,
        )

    @cached_property
    def groups(self) -> list[FieldGroup]:
        def laid_out(field: Field) -> tuple[int, int, int | None, str | None]:
            table = self.tables[field.table]
            dim = table.dim if field.embedded or field.sequence else 0
            return table.width, dim, table.dim if field.linear else None, field.sequence

        groups, first = [], 0
        for alike, fields in groupby(self.fields, laid_out):
            count = len(list(fields))
            groups.append(FieldGroup(slice(first, first + count), count, *alike))
            first += count
        return groups
