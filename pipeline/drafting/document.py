"""A drafted config, and its YAML with the comments that explain the guesses."""

import json
import textwrap
from dataclasses import dataclass, field
from typing import Any

import yaml

SPLIT_NOTES = {
    "fraction": "validation and test rows are drawn at random",
    "request": "whole requests are held out at random",
    "time": "the latest rows are held out",
}


@dataclass
class Draft:
    """A guessed config, with the reasons for leaving columns out and for the choice of split.

    It is separate from `Config` because a person is meant to check it. Its YAML has only the keys
    that were given or guessed, with comments that explain the guesses.
    """

    output: str
    data: dict[str, Any]
    rows: int
    """How many sampled rows the guesses rest on."""
    dense: list[Any] = field(default_factory=list)
    sparse: list[Any] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The columns that did not become features, grouped by the reason."""
    split_hint: str = ""
    evaluation: dict[str, str] = field(default_factory=dict)
    offered: list[Any] = field(default_factory=list)
    """Entries of `data.labels` for the outcomes that were left out. They are only a comment."""
    tracked: dict[str, Any] = field(default_factory=dict)
    """The keys of `features` for counters and histories."""

    @property
    def settings(self) -> dict[str, Any]:
        features = {"dense": self.dense, "sparse": self.sparse, **self.tracked}
        named = {"output": self.output, "data": self.data, "evaluation": self.evaluation}
        return named | {"features": features}

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)

    def to_yaml(self) -> str:
        lines = [
            f"# Drafted by `clickrank init` from {self.rows:,} rows. Check the columns' roles."
        ]
        lines += [f"output: {_flow(self.output)}", "data:"]
        notes = {
            "split": SPLIT_NOTES[self.data["split"]["by"]] + self.split_hint,
            "explode": "each row is a request, and becomes a row for each candidate",
            "position": "it explains clicks in training, and is not needed to score",
            "columns": "the file has no header",
            "label_values": "the rarer value is taken for the click; swap them if it is not",
        }
        for key, value in self.data.items():
            note = f"  # {notes[key]}" if key in notes else ""
            lines.append(f"  {key}: {_flow(value)}{note}")
        if self.offered:
            lines.append(
                "  # To learn these outcomes too, uncomment `labels` and those that you want."
            )
            lines += [
                "  # labels:",
                *(f"  #   - {_line(x)}" for x in [self.data["label"], *self.offered]),
            ]
        if self.evaluation:
            lines.append(f"evaluation: {_flow(self.evaluation)}")
        lines.append("features:")
        if self.dense:
            lines += ["  # Numbers", f"  dense: {_flow(self.dense)}"]
        if all(isinstance(feature, str) for feature in self.sparse):
            lines += ["  # Ids", f"  sparse: {_flow(self.sparse)}"] * bool(self.sparse)
        else:
            lines += ["  # Ids", "  sparse:", *(f"    - {_flow(f)}" for f in self.sparse)]
        if self.tracked:
            lines.append(
                "  # Built from earlier rows. A server keeps them fresh only if you POST /events."
            )
        for key, value in self.tracked.items():
            listed = [f"    - {_flow(entry)}" for entry in value] if isinstance(value, list) else []
            lines += [f"  {key}:", *listed] if listed else [f"  {key}: {value}"]
        for reason, names in self.left_out.items():
            note = f"Left out, {ascii(reason)[1:-1]}: {', '.join(map(repr, names))}"
            lines += textwrap.wrap(note, 100, initial_indent="# ", subsequent_indent="#   ")
        return "\n".join(lines) + "\n"


def _line(value: Any) -> str:
    """Writes a value for a comment, which a line break in a column's name must not end."""
    return text if (text := _flow(value)).isprintable() else json.dumps(value)


def _flow(value: Any) -> str:
    """Writes a value as YAML in flow style, such as `[a, b]`, wrapping it if it is long."""
    text = yaml.safe_dump(
        json.loads(json.dumps([value])),  # a list that is used twice would get an anchor
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=90,
    )
    return text.strip()[1:-1].replace("\n", "\n    ")
