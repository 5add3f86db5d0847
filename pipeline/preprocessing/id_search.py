"""Looks up id hashes in the id map to find their rows in an embedding table."""

from collections.abc import Sequence

import numpy as np

from clickrank.pipeline.jit import ONE, jit, jit_callable
from clickrank.pipeline.preprocessing.id_map import LOW_BITS, TableMap, home_of, shared_row_of

KEYS_IN_CACHE = 2048
"""The search makes several passes over this many keys at a time, so they stay in the CPU cache."""
TWO, HALF = np.uint64(2), np.uint64(32)


class Searcher:
    """Looks up ids in several tables with one call, since a call costs more than a few searches."""

    def __init__(self, tables: Sequence[TableMap], slots: np.ndarray) -> None:
        terms = [(table.first_slot, table.homes, table.shared_rows) for table in tables]
        self._terms = np.array(terms, np.uint64).reshape(-1, 3)
        self._shared_counts = np.array([table.shared_count for table in tables], np.float32)
        self._words = slots.view(np.uint64)

    def __call__(self, hashes: np.ndarray, rows: np.ndarray, rarities: np.ndarray) -> None:
        """Writes each hash's table row into `rows`, and the row's rarity into `rarities`.

        All three are [table, id]. A row's rarity is one over the number of times that training
        looks it up in an epoch.
        """
        described = self._words, self._terms, self._shared_counts
        held = np.empty(KEYS_IN_CACHE, np.uint64)
        _search_each(hashes, *described, held, rows, rarities, rarities.view(np.int32))


def search(
    hashes: np.ndarray, table: TableMap, slots: np.ndarray, rows: np.ndarray, rarities: np.ndarray
) -> None:
    """The same for one table."""
    Searcher([table], slots)(hashes[None], rows[None], rarities[None])


def own_rows(hashes: np.ndarray, table: TableMap, slots: np.ndarray) -> np.ndarray:
    """Returns each hash's own table row, or -1 if it falls into a shared row."""
    rows, rarities = np.empty(len(hashes), np.int32), np.empty(len(hashes), np.float32)
    search(np.require(hashes, requirements=["C", "W"]), table, slots, rows, rarities)
    return np.where(rows >= table.shared_rows, rows, np.int32(-1))


@jit
def _search_each(
    hashes: np.ndarray,
    words: np.ndarray,
    terms: np.ndarray,
    shared_counts: np.ndarray,
    held: np.ndarray,
    rows: np.ndarray,
    rarities: np.ndarray,
    bits: np.ndarray,
) -> None:
    for at in range(len(hashes)):
        own, homes, shared = words[TWO * terms[at, 0] :], terms[at, 1], terms[at, 2]
        count = shared_counts[at]
        _search(hashes[at], own, homes, shared, count, held, rows[at], rarities[at], bits[at])


@jit_callable
def _search(
    hashes: np.ndarray,
    words: np.ndarray,
    homes: np.uint64,
    shared_rows: np.uint64,
    shared_count: np.float32,
    held: np.ndarray,
    all_rows: np.ndarray,
    rarities: np.ndarray,
    rarity_bits: np.ndarray,
) -> None:
    """Does the search, reading each slot as two 64-bit words: its key, and its row and count.

    A count of 0 means that the key was not found. The work is cut into several short loops because
    each of them either vectorizes, or lets the cache misses of many searches overlap.
    """
    for top in range(0, len(hashes), KEYS_IN_CACHE):
        tile = slice(top, top + KEYS_IN_CACHE)
        keys, rows, counts, bits = hashes[tile], all_rows[tile], rarities[tile], rarity_bits[tile]
        for index in range(len(keys)):
            held[index] = TWO * home_of(keys[index], homes)
        for index in range(len(keys)):
            held[index] += TWO * np.uint64(words[held[index]] < keys[index])
        for index in range(len(keys)):
            key, at = keys[index], held[index]
            while words[at] < key:
                at += TWO
            held[index] = words[at + ONE] * np.uint64(words[at] == key)
        for index in range(len(keys)):
            bits[index] = count = held[index] >> HALF
            shared = shared_row_of(keys[index], shared_rows)
            rows[index] = held[index] & LOW_BITS if count else shared
        for index in range(len(keys)):
            counts[index] = np.float32(1) / (counts[index] if counts[index] else shared_count)
