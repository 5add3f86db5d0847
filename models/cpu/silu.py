"""SiLU and its derivative, in a form that numba can vectorize."""

import math
from typing import Any

import numba
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

ONE, SATURATED, LOG2_E = map(np.float32, (1, 60, math.log2(math.e)))
ROUNDER = np.float32(1.5 * 2**23 + 127)
"""Adding this to a float rounds it, and leaves in its low bits the exponent of that power of 2."""
_FITTED = Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=Polynomial)
POWER_OF_TWO = tuple(_FITTED.coef.astype(np.float32))
"""The terms of a polynomial that is close to 2 ** t, for t from -0.5 to 0.5."""


@numba.njit(inline="always", error_model="numpy")
def sigmoid(y: Any) -> Any:
    """Numba cannot vectorize a loop that calls `exp`. So this takes exp(-y) as a power of two,
    whose whole part goes straight into a float's exponent. It is within 2e-7 of the true value."""
    power = min(max(-y * LOG2_E, -SATURATED), SATURATED)
    rounded = np.float32(power + ROUNDER)
    scale = np.uint32(rounded.view(np.uint32) << np.uint32(23)).view(np.float32)
    t, (a, b, c, d, e, f) = power - (rounded - ROUNDER), POWER_OF_TWO
    return ONE / (ONE + scale * (a + t * (b + t * (c + t * (d + t * (e + t * f))))))


@numba.njit(inline="always", error_model="numpy")
def silu_and_slope(y: Any) -> Any:
    gate = sigmoid(y)
    return y * gate, gate + y * gate * (ONE - gate)
