"""How a label's logit stands for its prediction. It needs no torch."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import BaseModel


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(float)))


class Link(BaseModel):
    """A label's link function, as in a generalized linear model.

    Every head gives one unbounded value for each label, which we call a logit whatever the label's
    kind. The link scales a number so that its logit is near 0 and varies by about 1, as a binary
    label's does. So one set of rates and penalties suits watch times in milliseconds and clicks.
    """

    function: Literal["logit", "log", "identity"] = "logit"
    """`log` is for a number that is never negative and has a long tail, `identity` for others."""
    mean: float = 0.0
    deviation: float = 1.0
    signed: bool = False
    """Whether the number was ever negative in training, so that it cannot be a gain in NDCG."""
    given: str | None = None
    """The label whose probability multiplies this one's prediction."""

    @property
    def kind(self) -> str:
        return "binary" if self.function == "logit" else "number"

    def predictions(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities or, for a number, expected values in the label's own unit."""
        if self.function == "logit":
            return sigmoid(logits)
        if self.function == "log":
            return self.mean * np.exp(logits.astype(float).clip(max=80))
        return self.mean + self.deviation * logits.astype(float)


def links_for(labels: Iterable[str], given: dict[str, Link]) -> dict[str, Link]:
    """A link for each label, in order. One that has none is binary, as all were in format 1."""
    return {name: given.get(name, Link()) for name in labels}
