"""Infers, once and from a sample, how each column of a training log writes numbers and dates."""

from contextlib import suppress
from itertools import islice

from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.notation import PLAIN, Notation, Sign, usual_notation
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import RawFile, Wanted
from clickrank.pipeline.sources.sample import GLANCE, SURVEY, Sampled, sample

ATTEMPTS = [(GLANCE, 20_000), (SURVEY, 1_000_000)]
"""How much of the log to read, and how many rows to sample, in each attempt. The second, larger
attempt is made only if the first leaves some ambiguous cell unreadable.
"""


def settle(encoder: Encoder, files: list[RawFile]) -> Encoder:
    """Returns the encoder with the notations that a sample of the files shows.

    Notations that the encoder already has are only extended, since a model may depend on them.
    """
    encoder, derived = _with_replacements_marked(encoder, files), encoder.derivation.columns
    columns = [
        column
        for column in encoder.columns + encoder.extras
        if column.kind not in ("id", "ids", "text") or column.weighted or column.source in derived
    ]
    probe = encoder.model_copy(update={"columns": columns, "extras": []})
    notations = encoder.notations or {}
    needed = derived or encoder.derivation.where or any(c.kind != "label" for c in columns)
    for effort, rows in ATTEMPTS if needed else ():
        try:
            parts = sample(files, encoder.written, probe.wanted, rows, effort)
        except UserError as error:
            if isinstance(error.__cause__, OSError):
                raise
            break  # Preprocessing will meet the same fault, and can name its line.
        signs = _signs_in(probe, parts)
        notations = _notations_from(signs, parts, encoder.notations)
        settled = probe.model_copy(update={"notations": notations})
        if not _in_doubt(signs) or not _in_doubt(_signs_in(settled, parts)):
            break
    return encoder.model_copy(update={"notations": notations})


def _with_replacements_marked(encoder: Encoder, files: list[RawFile]) -> Encoder:
    """Marks the derived columns that the log also has, so that scoring never takes the log's."""
    if not (names := list(encoder.derivation.columns)):
        return encoder
    every = list({*encoder.wanted.names, *names})
    encoder = encoder.model_copy(update={"derivation": encoder.derivation.model_copy(deep=True)})
    with suppress(UserError):  # Preprocessing will meet the same fault.
        wanted = Wanted(every, frozenset(every))
        for frame, _ in sample(files, encoder.written, wanted, GLANCE.rows, GLANCE):
            for name in names:
                encoder.derivation.columns[name].in_log |= frame[name].null_count() < len(frame)
    return encoder


def _signs_in(encoder: Encoder, parts: list[Sampled]) -> dict[str, set[Sign]]:
    """Encodes the sample only to collect each column's evidence of its notation."""
    signs: dict[str, set[Sign]] = {}
    for frame, hints in parts:
        context = encoder.context(hints).scratch(signs=signs, notations=encoder.notations or {})
        # The first run of rows is sample enough, and a long list makes the others slow.
        for rows in islice(encoder.expansion.apply(frame, encoder.underived, context), 1):
            encoder.arrays(rows.frame, context.scratch())
    return signs


def _notations_from(
    signs: dict[str, set[Sign]], parts: list[Sampled], earlier: dict[str, Notation] | None
) -> dict[str, Notation]:
    """Decides each column's notation. Plain ones are left out, since that is the default."""
    usual = usual_notation(signs.values(), all(part.hints.semicolons for part in parts))
    found = {name: Notation.shown_by(seen, usual) for name, seen in sorted(signs.items())}
    if earlier is not None:
        found = earlier | {n: earlier.get(n, PLAIN).extended(later) for n, later in found.items()}
    return {name: notation for name, notation in found.items() if notation != PLAIN}


def _in_doubt(signs: dict[str, set[Sign]]) -> bool:
    return any("refused" in seen for seen in signs.values())
