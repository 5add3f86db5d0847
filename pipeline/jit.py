"""Compiles loops with numba, but only once there is enough work to pay for loading it.

`jit` marks a loop that Python code calls. `jit_inline` and `jit_callable` mark the functions that
such a compiled loop may call.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

INTERPRETED_ITEMS = 4000
"""A loop runs as plain Python until its calls add up to this many items.

Importing numba and loading a compiled loop takes most of a second, and a first compile takes
several, so small inputs are quicker without it.
"""
ONE = np.uint64(1)
"""Adding this keeps an index unsigned, which spares numba a check for negative indexes."""
_eager = False
_jitable_functions: list[tuple[Callable[..., Any], str]] = []


def jit_inline(function: Function) -> Function:
    """Lets compiled loops inline a function. For all other callers it stays Python and NumPy."""
    _jitable_functions.append((function, "always"))
    return function


def jit_callable(function: Function) -> Function:
    """Like `jit_inline`, but compiled loops call the function and do not inline it.

    Use it for a function that has a loop, since numba cannot inline a loop twice.
    """
    _jitable_functions.append((function, "never"))
    return function


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from numba.extending import register_jitable

    from clickrank.models.compiled import cached_njit

    for waiting in list(_jitable_functions):
        _register(register_jitable, *waiting)
    # Without numba's runtime a compiled loop cannot allocate, but it counts no references either.
    return cached_njit(function, _nrt=False)


@cache
def _register(register: Callable[..., Any], function: Callable[..., Any], inline: str) -> None:
    register(inline=inline)(function)


def always_compile() -> None:
    """Compiles every loop at its first call, so that a server's warm-up leaves none for later."""
    global _eager
    _eager = True


def jit(function: Function) -> Function:
    """Runs a function as plain Python at first, and as a compiled loop once it has had enough work.

    The first argument must be an array, and its size is the measure of a call's work. The function
    cannot allocate arrays, so the caller passes in those that it fills.
    """
    spent = 0

    @wraps(function)
    def call(*args: Any) -> Any:
        nonlocal spent
        spent += args[0].size + 1
        if spent > INTERPRETED_ITEMS or _eager:
            return _compiled(function)(*args)
        with np.errstate(over="ignore"):
            return function(*args)

    return cast(Function, call)


@jit
def take(values: np.ndarray, places: np.ndarray, into: np.ndarray) -> None:
    """Copies `values[places]` into `into`. It checks no bounds, so it is quicker than NumPy's."""
    for index in range(len(places)):
        into[index] = values[np.uint64(places[index])]
