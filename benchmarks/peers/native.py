"""Vowpal Wabbit and xLearn. Parsing text is left out of the time wherever they allow that.

native MODEL TRAIN TEST SCORES
"""

import os
import re
import subprocess
import sys
import time

from benchmarks.peers import common as c


def wabbit(name, train, test, scores):
    import vowpalwabbit

    def run(*arguments):
        started = time.perf_counter()
        vowpalwabbit.Workspace(arg_list=["--quiet", *arguments]).finish()
        return time.perf_counter() - started

    # Within one namespace, `cc` is each pair once, and each id with itself.
    learn = ["-d", train, "-c", "-b", "24", "--loss_function", "logistic"]
    learn += ["-q", "cc", "-l", "0.05"] if name == "poly2" else []
    if not os.path.exists(f"{train}.cache"):
        run(*learn)
    seconds = run(*learn)
    if not os.path.exists(model := f"{train}.{name}"):  # saving is left out of the time
        run(*learn, "-f", model)
    run("-t", "-d", test, "-i", model, "-p", scores)
    return seconds


def xlearn_fit(name, train, test, scores):
    import xlearn

    os.environ.setdefault("USER", "benchmark")  # it crashes without one
    model = xlearn.create_fm() if name == "fm" else xlearn.create_ffm()
    model.setTrain(train)
    settings = {"task": "binary", "lr": 0.1, "lambda": 2e-5, "epoch": 1}
    model.fit(settings | {"k": c.DIM if name == "fm" else c.FFM_DIM}, f"{scores}.model")
    model.setTest(test)
    model.predict(f"{scores}.model", scores)


def xlearn_seconds(*arguments):
    """From its own table of epochs, which its C++ prints."""
    command = [sys.executable, "-m", "benchmarks.peers.native", "fit", *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"100%.* 1 +[\d.]+ +([\d.]+)", printed)[1])


if __name__ == "__main__":
    if sys.argv[1] == "fit":
        xlearn_fit(*sys.argv[2:])
    else:
        c.report(
            seconds=(wabbit if sys.argv[1] in ("lr", "poly2") else xlearn_seconds)(*sys.argv[1:])
        )
