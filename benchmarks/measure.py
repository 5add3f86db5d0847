"""Timing whole commands, and writing tables into the docs."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks.environments import ROOT, python_of

CLICKRANK = [sys.executable, "-m", "clickrank"]
DOC = ROOT / "docs/benchmarks.md"
ALWAYS_SET = {
    # An installed package has its bytecode, so no timed command should compile its source.
    "PYTHONDONTWRITEBYTECODE": "",
    # Every store here is on loopback, so no command has a reason to ask a cloud for credentials.
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass
class Measurement:
    seconds: float
    peak_gb: float
    """Of all its processes together, with shared pages counted once."""
    largest_gb: float
    """Of its largest process."""
    output: str
    began: float
    """By the clock that all processes share."""

    @property
    def result(self):
        return json.loads(re.findall(r"^RESULT (.*)", self.output, re.MULTILINE)[-1])


def run(*command, env=None):
    env = os.environ | ALWAYS_SET | (env or {})
    with tempfile.TemporaryFile("w+") as log:
        began, started, peak, largest = time.time(), time.perf_counter(), 0, 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=ROOT, env=env)
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.5)
                break
            with suppress(psutil.Error):
                members = [process, *process.children(True)]
                peak = max(peak, sum(_kilobytes(m, "smaps_rollup", "Pss") for m in members))
                largest = max(largest, *(_kilobytes(m, "status", "VmHWM") for m in members))
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status:
        raise subprocess.SubprocessError(f"{command} failed:\n{output[-3000:]}")
    return Measurement(seconds, peak * 1024 / 1e9, largest * 1024 / 1e9, output, began)


def _kilobytes(process, file, key):
    with suppress(OSError, TypeError), open(f"/proc/{process.pid}/{file}") as lines:
        return int(re.search(rf"^{key}: *\t? *(\d+)", lines.read(), re.MULTILINE)[1])
    return 0


def peer(name, script, *arguments, env=None):
    return run(python_of(name), "-m", f"benchmarks.peers.{script}", *arguments, env=env)


def rate(rows_per_second):
    return (
        f"{rows_per_second / 1e6:.2f}M"
        if rows_per_second >= 1e6
        else f"{rows_per_second / 1e3:.1f}k"
    )


class Table:
    """Replaces the table between two markers in the docs, if all its rows get measured."""

    def __init__(self, name, *header):
        assert f"<!-- {name} -->" in DOC.read_text(), f"{DOC} has no place for {name}"
        self._name, self._lines = name, [header, ["---"] * len(header)]
        print(" | ".join(header))

    def add(self, *cells):
        self._lines.append(cells)
        print(" | ".join(cells), flush=True)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is None:
            text = "".join(f"| {' | '.join(cells)} |\n" for cells in self._lines)
            pattern = rf"(?s)(?<=<!-- {self._name} -->\n).*?(?=<!-- end -->)"
            DOC.write_text(re.sub(pattern, lambda _: text, DOC.read_text(), count=1))
