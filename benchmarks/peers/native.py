"""Vowpal Wabbit and xLearn, on files in their own formats.

native train PEER MODEL TEXT SAVED
native score PEER MODEL TEXT SAVED SCORES
native epoch PEER MODEL TEXT SAVED: also times an epoch, without the parsing of text
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.peers import common as c


def _wabbit(*arguments):
    import vowpalwabbit

    vowpalwabbit.Workspace(arg_list=["--quiet", *arguments]).finish()


def _learning(model, text):
    # Within one namespace, `cc` is each pair once, and each id with itself.
    pairs = ["-q", "cc", "-l", "0.05"] if model == "poly2" else []
    return ["-d", text, "-b", "24", "--loss_function", "logistic", *pairs]


def _xlearn(model, text):
    import xlearn

    # It keeps what it has parsed beside the text, and would skip the parsing in a later round.
    Path(f"{text}.bin").unlink(missing_ok=True)
    os.environ.setdefault("USER", "benchmark")  # it crashes without one
    return {"lr": xlearn.create_linear, "fm": xlearn.create_fm, "ffm": xlearn.create_ffm}[model]()


def train(peer, model, text, saved):
    if peer == "vw":
        return _wabbit(*_learning(model, text), "-f", saved)
    (learner := _xlearn(model, text)).setTrain(text)
    settings = {"task": "binary", "lr": 0.1, "lambda": 2e-5, "epoch": 1}
    return learner.fit(settings | {"k": c.FFM_DIM if model == "ffm" else c.DIM}, saved)


def score(peer, model, text, saved, scores):
    if peer == "vw":
        return _wabbit("-t", "-d", text, "-i", saved, "-p", scores)
    (learner := _xlearn(model, text)).setTest(text)
    return learner.predict(saved, scores)


def epoch(peer, model, text, saved):
    if peer == "vw":
        _wabbit(*_learning(model, text), "-c", "-f", saved)  # this also writes its cache
        started = time.perf_counter()
        _wabbit(*_learning(model, text), "-c")
        return c.report(seconds=time.perf_counter() - started)
    # Only xLearn's C++ knows that time, and prints it in a table of epochs.
    command = [sys.executable, "-m", __spec__.name, "train", peer, model, text, saved]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return c.report(seconds=float(re.search(r"100%.* 1 +[\d.]+ +([\d.]+)", printed)[1]))


if __name__ == "__main__":
    {"train": train, "score": score, "epoch": epoch}[sys.argv[1]](*sys.argv[2:])
