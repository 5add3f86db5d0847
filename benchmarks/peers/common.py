"""What the peers' scripts share. It must import in each of their environments."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

NUMBERS = [f"I{i}" for i in range(1, 14)]
IDS = [f"C{i}" for i in range(1, 27)]
COLUMNS = ["label", *NUMBERS, *IDS]
BATCH, DIM, FFM_DIM, MLP, CROSS_LAYERS, MIN_COUNT = 4096, 16, 4, [400, 400, 400], 3, 5
RANK, EXPERTS = 32, 4
WIDTH = DIM * len(IDS) + len(NUMBERS)
UNTIMED_STEPS, WINDOW_STEPS = 5, 20


@dataclass
class Log:
    """A real log's three CSV files, and the role of each column. The label is named `label`."""

    FILE = "log.json"

    folder: str
    ids: list
    numbers: list = field(default_factory=list)
    lists: dict = field(default_factory=dict)
    """Each list's separator."""
    request: str | None = None
    """If set, the log is judged by the mean AUC within each value of this column."""

    @property
    def metric(self):
        return "request_auc" if self.request else "auc"

    def path(self, split):
        return f"{self.folder}/{split}.csv"

    def save(self):
        Path(self.folder, self.FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder):
        return cls(**json.loads(Path(folder, cls.FILE).read_text()))

    def read(self, split):
        """With pandas, as the peers' own tutorials do. A missing id is the empty text."""
        import pandas as pd

        text = [*self.ids, *self.lists]
        types = dict.fromkeys(text, str) | dict.fromkeys(self.numbers, "float32")
        rows = pd.read_csv(self.path(split), dtype=types, keep_default_na=False, na_values=[""])
        rows[text] = rows[text].fillna("")
        return rows

    def inputs(self, frames):
        """The features, with a column of zeros and ones for each item of each list.

        The whole list stays too, as a category.
        """
        import pandas as pd

        for name, separator in self.lists.items():
            items = [f[name].str.get_dummies(separator).add_prefix(f"{name} ") for f in frames]
            items = [own.reindex(columns=items[0].columns, fill_value=0) for own in items]
            frames = [pd.concat(pair, axis=1) for pair in zip(frames, items, strict=True)]
        return [rows.drop(columns=["label", *filter(None, [self.request])]) for rows in frames]

    def auc(self, rows, scores):
        """By the rank sum, for all rows or within each request."""
        rows = rows[["label"]].assign(score=scores, group=rows[self.request] if self.request else 0)
        rows["rank"] = rows.groupby("group")["score"].rank() * rows["label"]
        groups = rows.groupby("group")
        clicks, others = (sums := groups["label"].sum()), groups.size() - sums
        return float(
            ((groups["rank"].sum() - clicks * (clicks + 1) / 2) / (clicks * others)).mean()
        )


class Done(Exception):
    pass


def report(**result):
    print(f"\nRESULT {json.dumps(result)}", flush=True)


class Clock:
    """Call it after each optimizer step. It raises `Done` after one epoch."""

    def __init__(self, rows):
        self.ticks, self._rows = [], rows

    def __call__(self, *_):
        self.ticks.append(time.perf_counter())
        if len(self.ticks) * BATCH >= self._rows:
            raise Done

    def report(self, auc):
        marks = self.ticks[UNTIMED_STEPS - 1 :: WINDOW_STEPS]
        windows = [WINDOW_STEPS * BATCH / (marks[i + 1] - marks[i]) for i in range(len(marks) - 1)]
        rate = (self._rows - UNTIMED_STEPS * BATCH) / (self.ticks[-1] - marks[0])
        report(rate=rate, windows=windows, auc=auc)
