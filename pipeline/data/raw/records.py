"""Where the records of delimited text begin and end. It follows the rules of Arrow's parser."""

import numpy as np

from clickrank.pipeline.data.kernels import kernel

QUOTE, LINE_FEED, CARRIAGE_RETURN, SPACE = b'"\n\r '
CELL_START, UNQUOTED, QUOTED, QUOTE_SEEN = range(4)
RUNAWAY = -1


def scan(text: bytes, separator: str, quoted: bool) -> np.ndarray:
    """(start, end, cells) for each non-empty record that a line break ends.

    `cells` is RUNAWAY where a stray quote has swallowed the lines after it.
    """
    found = np.empty((text.count(b"\n") + text.count(b"\r"), 3), np.int64)
    return found[: _scan(np.frombuffer(text, np.uint8), ord(separator), quoted, found)]


@kernel
def _scan(text: np.ndarray, separator: int, quoted: bool, found: np.ndarray) -> int:
    count, start, cells = 0, 0, 1
    state, spans_lines, runaway = CELL_START, False, False
    for at in range(len(text)):
        byte = text[at]
        if state == QUOTED:
            if byte == QUOTE:
                state = QUOTE_SEEN
            elif byte == LINE_FEED:
                spans_lines = True
        elif byte == separator:
            cells += 1
            state, spans_lines = CELL_START, False
        elif byte in (LINE_FEED, CARRIAGE_RETURN):
            if at > start:
                found[count, 0], found[count, 1] = start, at
                found[count, 2] = RUNAWAY if runaway else cells
                count += 1
            start, cells = at + 1, 1
            state, spans_lines, runaway = CELL_START, False, False
        elif byte == QUOTE and quoted and state != UNQUOTED:
            state = QUOTED
        else:
            runaway |= state == QUOTE_SEEN and spans_lines and byte != SPACE
            state = UNQUOTED
    return count
