"""Defines the entries of `data.labels`."""

from collections import Counter
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from clickrank.models.settings import Named
from clickrank.pipeline.errors import suggestion

MOST_LABELS = 16


class Label(Named):
    """One outcome that the model learns to predict. A bare name is short for `{name: ...}`."""

    name: str = Field(min_length=1)
    """The label's column, which may be a derived one."""
    kind: Literal["binary", "number"] = "binary"
    """A `binary` label says whether something happened, and the model predicts its probability. For
    a `number`, such as a watch time, the model predicts its mean.
    """
    values: tuple[str, str] | None = None
    """A binary label's two values, first for no and then for yes. They are needed only if they are
    not 0/1, -1/1, true/false or yes/no.
    """
    given: str | None = None
    """An earlier binary label without which this one cannot happen, as a purchase needs a click.
    This label counts as 0 wherever that one is 0, and is predicted for an impression, not for a
    click.
    """
    out_of: str | None = None
    """For an aggregated log, the column that says how many impressions a row stands for. The label
    then says how many of those it happened in.
    """
    weight: NonNegativeFloat = 1.0
    """How much this label counts in the loss. `serving.weights` is what counts in a ranking."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "number" and self.out_of:
            raise ValueError("a number takes no out_of; derive its mean, and set data.weight")
        if self.values and (self.kind == "number" or self.out_of):
            raise ValueError("only a binary label with no out_of takes values")
        if self.out_of == self.name:
            raise ValueError("out_of must name another column")
        return self


def check_labels(labels: list[Label]) -> list[Label]:
    """Checks the labels against each other. One that is `given` another inherits its `out_of`."""
    if twice := [name for name, count in Counter(x.name for x in labels).items() if count > 1]:
        raise ValueError(f"{twice[0]!r} is named twice")
    if not labels[0].weight:
        raise ValueError("the first label is the main one, so its weight may not be 0")
    earlier: dict[str, Label] = {}
    for label in labels:
        if label.given:
            if (condition := earlier.get(label.given)) is None or condition.kind != "binary":
                raise ValueError(
                    f"{label.name!r} is given {label.given!r}, which must be a binary label before "
                    f"it.{suggestion(label.given, earlier.keys() - {label.given})}"
                )
            if label.kind == "binary" and not label.values:
                label.out_of = label.out_of or condition.out_of
            elif condition.out_of:
                raise ValueError(
                    f"{label.name!r} is no count, so it cannot be given an aggregated label"
                )
            if label.out_of != condition.out_of:
                raise ValueError(f"{label.name!r} must have the same out_of as {label.given!r}")
        earlier[label.name] = label
    return labels
