"""Exact Adagrad: the gradients of a row that is looked up several times are summed first."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import prange

from clickrank.models.cpu import simd
from clickrank.models.cpu.simd import add, div, fill, load, mul, prefetch, sqrt, store, sub

AHEAD = 16
FREE = -1
START, STOP, FIRST_VALUE, MASK = range(4)
"""A task is a run of lookups, and no two tasks share a row. `MASK` gives a row's first slot."""


def _deal(
    ids: Any, cells: Any, weights: Any, shift: int, cursors: Any, dealt: Any, dealt_weights: Any
) -> None:
    """Sorts lookups by `id >> shift`, stably. The last of `cursors` ends as each part's stop."""
    threads, share = len(cursors), -(-len(ids) // len(cursors))
    for thread in prange(threads):
        own = cursors[thread]
        for row in ids[thread * share : (thread + 1) * share]:
            own[np.uint64(row >> shift)] += 1
    start = 0
    for part in range(cursors.shape[1]):
        for thread in range(threads):
            cursors[thread, part], start = start, start + cursors[thread, part]
    for thread in prange(threads):
        own = cursors[thread]
        for at in range(np.uint64(thread * share), np.uint64(min((thread + 1) * share, len(ids)))):
            own_part = np.uint64(ids[at] >> shift)
            to = np.uint64(own[own_part])
            dealt[0, to], dealt[1, to], own[own_part] = ids[at], cells[at], to + np.uint64(1)
            if len(weights):
                dealt_weights[to] = weights[at]


deal = simd.parallel(_deal)


@cache
def adagrad_kernel(width: int) -> Callable[..., None]:
    lanes, lines = simd.lanes_in(width), simd.lines_in(width)

    def update(
        ids: Any,
        cells: Any,
        weights: Any,
        tasks: Any,
        grad: Any,
        values: Any,
        sums: Any,
        maps: Any,
        entries: Any,
        totals: Any,
        rate: Any,
        eps: Any,
    ) -> None:
        """Each thread has a map of (row, entry) that is left free, and totals that are left 0."""
        for thread in prange(len(maps)):
            slots, taken, summed = maps[thread], entries[thread], totals[thread]
            for task in range(thread, len(tasks), len(maps)):
                first, mask = tasks[task, FIRST_VALUE], np.uint64(tasks[task, MASK])
                found, stop = 0, np.uint64(tasks[task, STOP])
                for at in range(np.uint64(tasks[task, START]), stop):
                    coming = np.int64(cells[min(at + np.uint64(AHEAD), stop - np.uint64(1))])
                    for line in range(lines):
                        prefetch(grad, coming * width + 16 * line)
                    row = ids[at]
                    slot = np.uint64(row) & mask
                    # The product is 0 for this row or a free slot: one branch, and rarely taken.
                    while np.int64(slots[slot, 0] - row) * np.int64(slots[slot, 0] - FREE):
                        slot = (slot + np.uint64(1)) & mask
                    is_new = int(slots[slot, 0] == FREE)
                    entry = slots[slot, 1] + is_new * (found - slots[slot, 1])
                    slots[slot, 0], slots[slot, 1], taken[np.uint64(found)] = row, entry, slot
                    found += is_new
                    weight = weights[at] if len(weights) else np.float32(1)
                    for lane in range(0, width, lanes):
                        into = entry * width + lane
                        more = mul(load(grad, np.int64(cells[at]) * width + lane, lanes), weight)
                        store(summed, into, add(load(summed, into, lanes), more))
                for entry in range(found):
                    slot = np.uint64(taken[entry])
                    taken[entry], slots[slot, 0] = slots[slot, 0], FREE
                for entry in range(found):
                    coming = first + np.int64(taken[min(entry + AHEAD, found - 1)]) * width
                    for line in range(lines):
                        prefetch(values, coming + 16 * line)
                        prefetch(sums, coming + 16 * line)
                    for lane in range(0, width, lanes):
                        cell = first + np.int64(taken[entry]) * width + lane
                        g = load(summed, entry * width + lane, lanes)
                        store(summed, entry * width + lane, fill(0, lanes))
                        squares = add(load(sums, cell, lanes), mul(g, g))
                        store(sums, cell, squares)
                        step = div(mul(g, rate), add(sqrt(squares), eps))
                        store(values, cell, sub(load(values, cell, lanes), step))

    return simd.parallel(update)
