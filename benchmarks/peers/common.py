"""What the peers' scripts share. It must import in each of their environments."""

import json
import time

NUMBERS = [f"I{i}" for i in range(1, 14)]
IDS = [f"C{i}" for i in range(1, 27)]
COLUMNS = ["label", *NUMBERS, *IDS]
BATCH, DIM, FFM_DIM, MLP, CROSS_LAYERS, MIN_COUNT = 4096, 16, 4, [400, 400, 400], 3, 5
RANK, EXPERTS = 32, 4
UNTIMED_STEPS, WINDOW_STEPS = 5, 20
STEPS_BETWEEN_VALIDATIONS = 50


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


class Race:
    """Like `Clock`, but ends at a validation AUC or a deadline. Validating is not counted."""

    def __init__(self, target, deadline):
        self._target, self._deadline = target, time.perf_counter() + deadline
        self.validate, self.steps, self.excused, self.auc = None, 0, 0.0, 0.0

    def __call__(self, *_):
        self.steps += 1
        late = time.perf_counter() - self.excused > self._deadline
        if late or self.steps % STEPS_BETWEEN_VALIDATIONS == 0:
            started = time.perf_counter()
            self.auc = max(self.auc, self.validate())
            self.excused += time.perf_counter() - started
            if late or self.auc >= self._target:
                raise Done

    def report(self, _):
        report(auc=self.auc, excused=self.excused, rows=self.steps * BATCH)
