"""Drafts a config from a sample of a log."""

import re
from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.drafting.columns import discover
from clickrank.pipeline.drafting.context import find_context
from clickrank.pipeline.drafting.document import Draft
from clickrank.pipeline.drafting.requests import exploded
from clickrank.pipeline.drafting.roles import Role, SampledColumn
from clickrank.pipeline.encoding import ids, numbers
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import RawFile, Wanted, find_files, mixed
from clickrank.pipeline.sources.chunks import normalized_name
from clickrank.pipeline.sources.hints import Hints
from clickrank.pipeline.sources.listing import fixed_root
from clickrank.pipeline.sources.sample import sample

SAMPLE_ROWS = 50_000
SAMPLE_CELLS = 10_000_000


def draft(source: str, label: str, written: FileFormat) -> Draft:
    """Samples the log at `source`, and guesses the role of each column other than the label."""
    files = find_files([source], "LOG")
    written, names, label = discover(files[0], written, label)
    repeated = {key for key, count in Counter(names).items() if count > 1}
    frame, hints = _sample(files, written, [n for n in names if n not in repeated], label)
    if requests := exploded(frame, label, ParseContext(written, hints)):
        frame, label = requests.frame, requests.label
    frame, labels, values = _labelled(frame, label, ParseContext(written, hints), files[0].uri)
    stem = re.sub(r"[^\w-]", "_", storage.name_of(fixed_root(source)).split(".")[0]) or "log"
    found = Draft(
        f"runs/{stem}",
        {"train": source, **(requests.keys if requests else {}), "label": label},
        len(frame),
    )
    found.data |= {"label_values": list(values)} if values else {}
    found.data |= written.model_dump(exclude_defaults=True)
    for name in sorted(repeated):
        found.leave_out(name, "several columns have the name")
    roles = {
        column.name: SampledColumn(column, labels, written, hints).role()
        for column in frame
        if column.name != label
    }
    for name in roles:
        if normalized_name(name) == normalized_name(label):
            roles[name] = Role("out", reason="the label again")
    _assign(found, find_context(found, roles, labels, requests.item if requests else None))
    if not found.dense and not found.sparse:
        reasons = "; ".join(f"{', '.join(n)}: {reason}" for reason, n in found.left_out.items())
        raise UserError(f"{source} has no column that could be a feature ({reasons}).")
    return found


def _sample(
    files: list[RawFile], written: FileFormat, names: list[str], label: str
) -> tuple[pl.DataFrame, Hints]:
    wanted = Wanted(names, frozenset(names) - {label}, label)
    chunks = sample(files, written, wanted, min(SAMPLE_ROWS, SAMPLE_CELLS // len(names)))
    frame = pl.DataFrame({n: _joined([chunk.frame[n] for chunk in chunks]) for n in names})
    return frame, Hints(chunks[0].hints.semicolons)


def _labelled(
    frame: pl.DataFrame, label: str, context: ParseContext, uri: str
) -> tuple[pl.DataFrame, np.ndarray, tuple[str, str] | None]:
    """Returns the rows with a valid label, their labels, and `data.label_values` if it is needed.

    It is needed if the column has two values that are not 0/1 or the like. The rarer of them is
    taken for the click.
    """
    cells, values = frame[label], None
    labels = numbers.parse_labels(cells, trial := context.scratch())
    if len(trial.problems) > 0.01 * len(frame):
        text = ids.canonical(ids.as_text(cells, context), context).alias("value")
        commonest_first = tuple(
            text.value_counts().sort("count", "value", descending=True)["value"]
        )
        if len(commonest_first) != 2 or "" in commonest_first:
            raise UserError(f"{uri}: {min(trial.problems.values())}.")
        values = commonest_first
        labels = numbers.match_labels(cells, values, trial := context.scratch())
    valid = np.delete(np.arange(len(frame)), list(trial.problems))
    return frame[valid], labels[valid].clip(0), values


def _joined(parts: list[pl.Series]) -> pl.Series:
    """Joins one column's sampled parts, whose files may differ in its type or lack it."""
    dtypes = {part.dtype for part in parts if part.null_count() < len(part)} or {parts[0].dtype}
    dtype = dtypes.pop()
    if dtypes or mixed.is_mixed(dtype.inner if isinstance(dtype, pl.List) else dtype):
        return pl.concat([mixed.to_text(part).alias(part.name) for part in parts])
    empty = pl.Series(parts[0].name, dtype=dtype)
    return pl.concat([part if part.dtype == dtype else empty.clear(len(part)) for part in parts])


def _assign(found: Draft, roles: dict[str, Role]) -> None:
    """Enters each column in the draft by its role.

    A list of numbers becomes the weights of a list of ids that has the same length in every row.
    """
    lists: dict[str, dict[str, Any]] = {}
    for name, role in roles.items():
        if role.kind == "list":
            found.sparse.append(lists.setdefault(name, {"name": name, **role.options}))
        elif role.kind in ("id", "number"):
            (found.sparse if role.kind == "id" else found.dense).append(name)
        elif role.kind == "out":
            found.leave_out(name, role.reason if name.strip() else "a row id, with no name")
    for name, role in roles.items():
        if role.kind == "weights":
            owners = (
                feature
                for owner, feature in lists.items()
                if np.array_equal(roles[owner].values, role.values)  # type: ignore[arg-type]
                and feature.get("separator") == role.options["separator"]
                and not {"weights", "weight_separator"} & set(feature)
            )
            if feature := next(owners, None):
                feature["weights"] = name
            else:
                found.leave_out(name, role.reason)
    found.sparse += [feature for role in roles.values() for feature in role.features]
