"""Compiles functions with numba, and keeps their machine code on disk for later runs."""

from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numba


def cached_njit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # Numba notices a change only to the function's own file, so after an upgrade it would go on
    # running the old code of helpers and constants from other files. It names its files by this.
    function.__qualname__ += f"_{_source_digest()}"
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder is writable, as in a read-only container
        return numba.njit(function, **options)


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = (file for part in ("models", "pipeline") for file in (package / part).rglob("*.py"))
    return blake2b(b"".join(map(Path.read_bytes, sorted(files))), digest_size=6).hexdigest()
