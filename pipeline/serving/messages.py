"""The JSON that the server takes and gives, from which its OpenAPI schema is made."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Row = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PredictRequest(Body):
    rows: list[Row]


class EventsRequest(Body):
    rows: list[Row]
    """Rows as they are logged, with their labels."""


class EventCounts(BaseModel):
    counted: int
    repeated: int
    too_old: int


class Probabilities(BaseModel):
    """With several labels, there is also a list named `predicted_<label>` for each. With counters
    or histories, `state` is `live`, or `bundle` if the live events could not be read."""

    model_config = ConfigDict(extra="allow")
    probabilities: list[float]
    version: str


class RankRequest(Body):
    context: Row = {}
    """Features that all candidates share."""
    candidates: list[Row]
    k: Annotated[int, Field(ge=1, strict=True)] | None = None
    weights: dict[str, Annotated[float, Field(strict=True)]] | None = None
    """Each label's weight in the score. The default is the bundle's, or the main label alone."""


class Ranked(BaseModel):
    """With several labels, there is also `predicted_<label>` for each. With several labels or any
    weights, `score` is what the ranking is sorted by."""

    model_config = ConfigDict(extra="allow")
    index: int
    probability: float


class Ranking(BaseModel):
    """With counters or histories there is also `state`, as for `/predict`."""

    model_config = ConfigDict(extra="allow")
    ranking: list[Ranked]
    version: str


class Readiness(BaseModel):
    """With counters or histories there is also `state`, as the latest request found it."""

    model_config = ConfigDict(extra="allow")
    version: str
    model: str
    columns: list[str]
    labels: list[str]
    newer_bundle_refused: bool


class Problem(BaseModel):
    detail: str
