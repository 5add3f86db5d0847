"""Lets a model from stored format 1 recognise a boolean however it is spelt.

Format 1's rules for ids hashed `True` and `true` differently. Such a model's tables cannot be
hashed again, but its id map shows which spelling it learnt, so the other spellings can be read as
that one.
"""

import numpy as np

from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.ids import BOOLEANS, hash_of
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fitted import Fitted
from clickrank.pipeline.preprocessing.id_search import own_rows


def with_synonyms(encoder: Encoder, fitted: Fitted, slots: str | np.ndarray) -> Encoder:
    """`slots` is the id map, or its URI."""
    if not encoder.format_1_rules:
        return encoder
    opened = id_map.fetch_slots(slots, fitted.slots) if isinstance(slots, str) else slots
    synonyms = {}
    for feature in (feature for feature in fitted.fields.features.sparse if not feature.part):
        table = fitted.tables[feature.table or feature.name]
        found: dict[str, str] = {}
        # Where some ids share a row, a spelling without a row may yet be one that training saw,
        # and that one must keep its score.
        for spellings in BOOLEANS if table.coverage == 1 else ():
            hashes = np.array(list(map(hash_of, spellings))).view(np.uint64)
            rows = own_rows(hashes, table, opened)
            known = [spelling for spelling, row in zip(spellings, rows, strict=True) if row >= 0]
            found |= {other: known[0] for other in spellings if known and other not in known}
        if found:
            synonyms[column_of(feature).name] = found
    return encoder.model_copy(update={"synonyms": synonyms | encoder.synonyms})
