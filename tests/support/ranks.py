"""Real ranks, joined by gloo, that stay up between tests."""

import multiprocessing
import os
import tempfile
import traceback

from clickrank.pipeline.errors import Failure
from clickrank.pipeline.job import for_evaluation, for_training

# Importing TorchRec takes seconds, so one process does it, and every rank is a fork of that one.
# The training package comes first because it sets variables that torch reads when it is imported.
multiprocessing.set_forkserver_preload(["clickrank.pipeline.training", "torchrec"])
STORE_VARIABLES = ("AWS_", "STORAGE_EMULATOR_HOST")


def _serve(rank, count, meeting, pipe):
    import torch
    import torch.distributed as dist

    from clickrank.pipeline.training.ranks import joined
    from clickrank.pipeline.training.worker import run

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=count)
    while True:
        job, variables = pipe.recv()
        os.environ.update(variables)
        try:
            with joined(job.config.train) as ranks:
                pipe.send(run(job, ranks))
        except Failure as error:
            pipe.send(error)
        except Exception:
            pipe.send(RuntimeError(traceback.format_exc()))


class RankPool:
    def __init__(self, count):
        context = multiprocessing.get_context("forkserver")
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes, self.closed = [], [], False
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = (rank, count, f"{self._folder.name}/ranks", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def train(self, config):
        return self._run(for_training(config))

    def evaluate(self, config):
        return self._run(for_evaluation(config))

    def _run(self, job):
        # A store may have been started since the ranks were, so they are told where it is.
        variables = {k: v for k, v in os.environ.items() if k.startswith(STORE_VARIABLES)}
        for pipe in self._pipes:
            pipe.send((job, variables))
        try:
            results = [pipe.recv() for pipe in self._pipes]
        except BaseException:  # such as the test's timeout
            self.close()  # or else the next job would be given this one's late answer
            raise
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results[0]

    def close(self):
        self.closed = True
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
