"""Defines the `features` section: which columns the model reads, and how."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from clickrank.models.settings import Named, Settings
from clickrank.pipeline.config.tracked import CounterSettings, Duration, HistorySettings, Transform
from clickrank.pipeline.errors import suggestion

MAX_LIST_LENGTH = 10_000
MOST_TRACKED = 64
DEFAULT_REFRESH = "5m"
MAX_TABLE_ROWS = 2**31 - 1  # An embedding table's row numbers are stored as int32.

TableRows = Annotated[int, Field(gt=0, le=MAX_TABLE_ROWS // 2)]
ListLength = Annotated[int, Field(gt=0, le=MAX_LIST_LENGTH)]


class Feature(Named):
    """What dense and sparse features have in common: a name, and a column to read.

    The two are separate so that one column can give several features, such as a time's hour and its
    weekday. In a config, a bare name is short for `{name: ...}`.
    """

    name: str
    """The feature's name. It is also the column to read, unless `column` is set."""
    column: str | None = None
    """The column to read, if not `name`. In JSON and Parquet, `a.b` names a nested field."""

    @property
    def source(self) -> str:
        return self.name if self.column is None else self.column


class DenseFeature(Feature):
    """A numeric feature, which reaches the model as a scaled value, as a bucket's id, or as both.

    Buckets are offered because only ids enter the pairwise terms of FM, FFM and POLY2.
    """

    transform: Transform | None = None
    """How the number is given to the model. `standard` standardizes it, `log` takes a signed log1p
    first, and `none` leaves it as it is. `bucket` turns it into an id, which models can cross, and
    `log+bucket` gives both the value and the id. By default it is chosen from the log.
    """
    buckets: Annotated[int, Field(ge=2, le=1024)] | None = None
    """How many quantile buckets to cut the number into. The default is 32, but on all but the
    smallest logs a number with at most 256 distinct values gets a bucket for each.
    """
    edges: Annotated[list[float], Field(min_length=1)] | None = None
    """Bucket edges to use in place of quantiles, in rising order. A number equal to an edge goes
    into the bucket above it.
    """
    size: ListLength | None = Field(default=None, exclude_if=lambda value: value is None)
    """Makes the feature a vector, such as a text embedding: each cell is a list of this many
    numbers. A vector is centred and scaled as a whole, and takes no `transform`.
    """

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.size and (self.transform or self.buckets or self.edges):
            raise ValueError("a vector takes no transform, buckets or edges")
        if self.edges and self.edges != sorted(set(self.edges)):
            raise ValueError("edges must rise")
        if self.edges or self.buckets:
            self.transform = self.transform or "bucket"
            if not self.bucketed:
                raise ValueError(f"transform {self.transform} takes no buckets or edges")
        return self

    @property
    def bucketed(self) -> bool:
        return self.transform in ("bucket", "log+bucket")


class TableOptions(Settings):
    """The settings of one embedding table, given on a sparse feature or a cross that uses it.

    Features that share a table may each set these keys, but must not disagree.
    """

    dim: PositiveInt | None = None
    """The length of this feature's vectors, in place of `model.embedding_dim`. Of the built-in
    models with vectors, only DCN and DCN-v2 allow lengths to differ.
    """
    min_count: PositiveInt | None = None
    """How often an id must occur in training to get an embedding row of its own. It overrides
    `features.min_count` for this feature's table.
    """
    max_ids: TableRows | None = None
    """The most ids that get an embedding row of their own. It overrides `features.max_ids` for this
    feature's table.
    """
    hash_size: TableRows | None = None
    """Hashes all ids into this many embedding rows, with no id map. Different ids may then share a
    row, however frequent they are.
    """


class SparseFeature(TableOptions, Feature):
    """A categorical feature: one id or a list of ids in each row, looked up in an embedding table.

    A list's vectors are pooled into one, so that a model sees one field however long the list is.
    """

    separator: Annotated[str, Field(min_length=1)] | None = None
    """The text, such as a comma, at which each cell is split into a list of ids."""
    is_list: bool = Field(False, alias="list", serialization_alias="list")
    """Whether the cells are lists, such as Parquet lists, JSON arrays or text like `[1, 2]`. It is
    set for you if the first training file stores the column as typed lists.
    """
    pooling: Literal["mean", "sum"] = "sum"
    """How the vectors of a list's ids are combined into one."""
    max_length: ListLength | None = None
    """The most ids to keep of each list. By default no list is cut."""
    keep: Literal["first", "last"] = "first"
    """Which end of a list is kept when `max_length` cuts it."""
    weights: str | None = None
    """The column with the id's weight or, for a list of ids, with a list of as many weights. Each
    id's vector is multiplied by its weight.
    """
    weight_separator: Annotated[str, Field(min_length=1)] | None = None
    """The text between an id and its weight, where both are written in one cell. For example, `:`
    reads `a:0.5|b:2`.
    """
    table: str | None = None
    """The name of the feature's embedding table, which by default is the feature's own name.
    Features that name the same table share its ids and vectors.
    """
    part: Literal["hour", "weekday"] | None = None
    """Reads the column as a time, and uses this part of it, in UTC, as the id."""

    model_config = Settings.model_config | {"serialize_by_alias": True}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.part and (self.multi_valued or self.weights):
            raise ValueError("a part of a time is neither a list nor weighted")
        if self.weights and self.weight_separator:
            raise ValueError("give weights or weight_separator, not both")
        return self

    @property
    def multi_valued(self) -> bool:
        return bool(self.is_list or self.separator or self.weight_separator)


class Cross(TableOptions):
    """A feature whose id is the combination of other features' ids.

    It lets even a linear model learn a weight for each combination. In a config, a bare list of
    names is short for `{of: [...]}`.
    """

    of: Annotated[list[str], Field(min_length=2)]
    """The names of the sparse or dense features to cross. A number is crossed by its bucket."""
    max_length: ListLength | None = None
    """The most combinations to keep in a row when lists are crossed; the first ones are kept. If it
    is not set, a row with more than 10,000 stops the run.
    """

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        return {"of": value} if isinstance(value, list) else value

    @property
    def name(self) -> str:
        return "*".join(self.of)


def _none_as_empty(value: Any) -> Any:
    return [] if value is None else value


class FeatureSettings(Settings):
    """The `features` section: every input of the model, and the default limits of its id tables.

    Features are always listed and never guessed, so that a new column in the log cannot change the
    model. `clickrank init` drafts the list.
    """

    dense: Annotated[list[DenseFeature], BeforeValidator(_none_as_empty)] = []
    """The numeric features. Each is a column's name, or a mapping with the keys of
    `features.dense`.
    """
    sparse: Annotated[list[SparseFeature], BeforeValidator(_none_as_empty)] = []
    """The id features. Each is a column's name, or a mapping with the keys of `features.sparse`."""
    crosses: list[Cross] = []
    """Combinations of features that become ids of their own. Each is a list of feature names, or a
    mapping with the keys of `features.crosses`.
    """
    refresh: Duration = Field(default=DEFAULT_REFRESH, exclude_if=lambda v: v == DEFAULT_REFRESH)
    """How often counters and histories move on. Time is cut into ticks of this length, and a row
    sees only the events of earlier ticks. Make it longer than it takes your events to reach the
    server.
    """
    counters: list[CounterSettings] = Field(
        default=[], max_length=MOST_TRACKED, exclude_if=lambda value: not value
    )
    """Decayed counts of earlier rows. Each is a mapping with the keys of `features.counters`."""
    histories: list[HistorySettings] = Field(
        default=[], max_length=MOST_TRACKED, exclude_if=lambda value: not value
    )
    """Lists of a feature's latest values. Each is a mapping with the keys of
    `features.histories`.
    """
    min_count: PositiveInt | None = None
    """How often an id must occur in training to get an embedding row of its own. Rarer ids are
    hashed into shared rows.
    """
    max_ids: TableRows = 20_000_000
    """The most ids in each table that get an embedding row of their own. If more qualify, the most
    frequent are kept.
    """

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for history in self.histories:
            if all(feature.name != history.of for feature in self.sparse):
                self.sparse = [*self.sparse, SparseFeature.model_validate(history.of)]
        keyed: dict[str, list[str]] = {}
        for counter in self.counters:
            if keyed.setdefault(counter.stem, counter.by) != counter.by:
                raise ValueError(f"two counters with different keys are named {counter.stem!r}")
        self.check_names()
        plain = [feature.name for feature in (*self.sparse, *self.dense)]
        for name in (name for cross in self.crosses for name in cross.of):
            if name not in plain:
                raise ValueError(f"the crossed {name!r} is no feature.{suggestion(name, plain)}")
            if any(vector.name == name for vector in self.vectors):
                raise ValueError(f"the crossed {name!r} is a vector, which has no buckets")
        single = {*self.keys, *(history.of for history in self.histories)}
        for feature in self.sparse:
            if feature.name in single and (feature.multi_valued or feature.part or feature.weights):
                raise ValueError(
                    f"{feature.name!r} is in a counter or a history, so it must be one plain id in "
                    "each row. data.derive can make such a column"
                )
        return self

    def check_names(self) -> None:
        for name, count in Counter(self.names).items():
            if count > 1:
                raise ValueError(f"{name!r} is named twice; give one a new name and a `column`")

    @property
    def names(self) -> list[str]:
        flat = self.flat
        plain = [feature.name for feature in (*flat.sparse, *flat.dense, *self.vectors)]
        return plain + [cross.name for cross in self.crosses]

    @property
    def vectors(self) -> list[DenseFeature]:
        return [feature for feature in self.dense if feature.size]

    @property
    def keys(self) -> list[str]:
        """The names that counters and histories are kept by."""
        tracked = [*(c.by for c in self.counters), *(h.by or [] for h in self.histories)]
        return list(dict.fromkeys(name for names in tracked for name in names))

    @property
    def has_ranks(self) -> bool:
        return any(counter.rank for counter in self.counters)

    def source_of(self, name: str) -> str:
        """A key may be named by its column, or by a sparse feature that reads that column."""
        return next((feature.source for feature in self.sparse if feature.name == name), name)

    def tables_of(self, key: list[str]) -> list[str]:
        """The tables of the sparse features whose ids are a counter's or a history's key."""
        sources = list(map(self.source_of, key))
        return [f.table or f.name for f in self.sparse if [f.source] == sources]

    @property
    def counted(self) -> list[DenseFeature]:
        """The numbers that the counters give. Counters with the same name share their age."""
        found: list[DenseFeature] = []
        ages: set[str] = set()
        for counter in self.counters:
            names = [name for name in counter.outputs if name not in ages]
            found += [DenseFeature(name=name, transform=counter.transform) for name in names]
            ages |= {name for name in names if name.removesuffix(":rank") == counter.age}
        return found

    def as_list(self, history: HistorySettings) -> SparseFeature:
        """The list feature that a history is to the tables and to a shallow model."""
        candidate = next(feature for feature in self.sparse if feature.name == history.of)
        return SparseFeature(
            name=history.output,
            column=history.column,
            list=True,
            separator=history.separator,
            pooling="mean",
            max_length=history.length,
            keep=history.keep,
            table=candidate.table or candidate.name,
        )

    @property
    def flat(self) -> Self:
        """These features as single numbers and bags of ids, which is all that later stages know.

        Counters have become numbers and histories lists, and vectors are left out.
        """
        dense = [feature for feature in self.dense if not feature.size] + self.counted
        sparse = self.sparse + list(map(self.as_list, self.histories))
        return self.model_copy(
            update={"dense": dense, "sparse": sparse, "counters": [], "histories": []}
        )
