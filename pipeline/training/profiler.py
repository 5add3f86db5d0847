"""Records a few training steps with torch's profiler, for `train.profile`."""

import os
import tempfile

import torch

from clickrank.pipeline import progress, storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.training.ranks import Ranks

WARM_UP_STEPS, RECORDED_STEPS = 20, 10


class Profiler:
    """Writes this rank's trace, which Perfetto and chrome://tracing can open."""

    def __init__(self, config: Config, ranks: Ranks, steps: range) -> None:
        """`steps` are those that the run has left. A short run has a shorter warm-up."""
        self._uri = storage.join(config.output, "profile", f"rank{ranks.rank}.json")
        steps = steps[: WARM_UP_STEPS + RECORDED_STEPS] if config.train.profile else range(0)
        self._steps = steps[-RECORDED_STEPS:]
        self._recording: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._recording is None:
            self._recording = torch.profiler.profile(record_shapes=True)
            self._recording.start()

    def close(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()
            with tempfile.TemporaryDirectory() as folder:
                recording.export_chrome_trace(path := os.path.join(folder, "trace.json"))
                storage.write(self._uri, storage.stream(path))
            progress.say(f"Wrote a trace of the steps from {self._steps[0]:,} to {self._uri}")
