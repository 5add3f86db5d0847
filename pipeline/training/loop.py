"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice

import torch

from clickrank.pipeline import progress
from clickrank.pipeline.checkpoints.checkpointer import Checkpointer
from clickrank.pipeline.checkpoints.index import Trained, Validation
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.config.metrics import loss_metric
from clickrank.pipeline.defaults import MOST_EPOCHS
from clickrank.pipeline.errors import Interrupted, NotFinite
from clickrank.pipeline.evaluation.live import Scalars
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training.averaging import is_sampled
from clickrank.pipeline.training.batch import Batch
from clickrank.pipeline.training.dataloader import DataLoader
from clickrank.pipeline.training.model import ShardedModel
from clickrank.pipeline.training.optimizers import schedule
from clickrank.pipeline.training.profiler import Profiler
from clickrank.pipeline.training.scoring import validate

STEPS_BETWEEN_SYNCS = 20
"""Only this often does the host wait for the device, to read the loss and agree on what is due."""
UNTIMED_STEPS = 5
CHECKPOINT_EVERY_SECONDS = 300
LEASE_CHECK_SECONDS = 3
CLUSTER_CHECK_SECONDS = 1
"""By default, `ray job stop` leaves a job only three seconds."""
MOST_LOSSES_KEPT = 1000

Listener = Callable[[float, Validation], None]
"""Called after each validation, with the share of the steps that is done and the best result."""


class Trainer:
    """Steps through the epochs, and validates, saves and stops when each is due.

    Every rank runs the same loop. Anything that one rank could decide differently from another,
    such as that five minutes have passed or that a signal has come, is agreed in `_sync`, since
    ranks that disagreed would wait for each other in different collectives.
    """

    def __init__(
        self,
        model: ShardedModel,
        dataloader: DataLoader,
        checkpointer: Checkpointer,
        trained: Trained,
        valid: Split,
        lease: Lease,
    ) -> None:
        self._model, self._dataloader, self._checkpointer = model, dataloader, checkpointer
        self._trained, self._valid, self._lease = trained, valid, lease
        self._ranks, self._settings, self._at = model.ranks, model.config.train, trained.progress
        self._planned = dataloader.train.steps * (self._settings.epochs or 1)
        self._scalars = Scalars(model.config.output if model.ranks.first else None)
        self._loss, self._rows = torch.zeros((), device=model.ranks.device), 0
        self._first_step = self._at.step
        self._profiler = Profiler(model.config, model.ranks, range(self._at.step, self._planned))
        self._saved_at = self._lease_seen = self._asked_at = self._clock = time.perf_counter()

    @property
    def _finished(self) -> bool:
        patience = self._settings.patience or math.inf
        return self._at.step >= self._planned or self._at.since_best >= patience

    def run(self, on_validation: Listener | None = None) -> None:
        self._on_validation = on_validation
        if self._at.step:
            progress.say(self._outlook())
        at, reader = self._at, self._dataloader.train
        every = self._settings.validate_every or math.inf
        self._leave_average()
        with ExitStack() as exits, progress.bar("Training", self._planned) as self._update:
            exits.callback(self._scalars.flush)
            exits.callback(self._profiler.close)
            while not self._finished:
                epoch, first = divmod(at.step, reader.steps)
                with closing(self._dataloader.batches(reader, epoch, first)) as batches:
                    while at.step < (end := (epoch + 1) * reader.steps) and not self._finished:
                        steps = int(min(end - at.step, every - at.step % every))
                        self._train(islice(batches, steps), at.step + steps)
        with self._timed("checkpoints"):
            self._checkpointer.wait()

    def _outlook(self) -> str:
        """What a rerun has left to do."""
        at = self._at
        if not self._finished:
            return f"Continuing from step {at.step:,}"
        if at.step >= self._planned:
            return f"Training has already ended, at step {at.step:,}. Raise train.epochs to go on."
        return (
            f"Training stopped early at step {at.step:,}, after {at.since_best} validations with "
            "no gain, so more epochs change nothing. Raise train.patience to go on."
        )

    def _train(self, batches: Iterator[Batch], last: int) -> None:
        """Trains up to step `last`. `batches` ends there, so none stays in the pipeline."""
        at, settings, model = self._at, self._settings, self._model
        model.set_mode(training=True)
        while at.step < last:
            factor = at.rate_scale * schedule(settings, at.step, self._planned)
            model.optimizers.scale_rates(factor, min((at.step + 1) / (at.ramp_steps + 1), 1))
            self._seed_dropout()
            self._profiler.before_step(at.step)
            output = model.step(batches)
            self._loss += output.loss
            self._rows += output.batch.rows
            at.step += 1
            self._sample_weights()
            due = bool(settings.checkpoint_every and at.step % settings.checkpoint_every == 0)
            warmed_up = at.step - self._first_step == UNTIMED_STEPS
            if due or warmed_up or at.step == last or at.step % STEPS_BETWEEN_SYNCS == 0:
                self._sync(due, may_validate=at.step == last)

    def _sample_weights(self) -> None:
        """In the first epoch the weights still improve too fast for their mean to be any better."""
        at, epoch = self._at, self._dataloader.train.steps
        if self._settings.average_weights and self._valid.rows and at.step > epoch:
            every = self._settings.validate_every or self._planned
            validation = min(-(-at.step // every) * every, self._planned)
            # An aggregated log has many short epochs, of which one would be too few to average.
            window = min(every, max(epoch, self._planned // MOST_EPOCHS))
            if is_sampled(at.step, validation, window):
                at.averaged += 1
                self._model.average.add(self._model.state(), at.averaged)

    def _swap_average(self) -> None:
        self._model.average.swap(self._model.state())
        self._model.loaded()
        self._at.swapped, self._checkpointer.holds = not self._at.swapped, None

    def _leave_average(self) -> None:
        """Goes back to the weights that training had, once their mean is validated and saved."""
        if self._at.swapped:
            self._swap_average()
            self._at.averaged = 0

    def _seed_dropout(self) -> None:
        """Seeds from the step alone, so that a resumed run draws what an unbroken one would."""
        seed = hash((self._settings.seed, self._ranks.rank, self._at.step)) % 2**32
        torch.default_generator.manual_seed(seed)
        if self._ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _sync(self, save: bool, may_validate: bool) -> None:
        """Sums the loss over the ranks, and has them agree on whether to save or to stop."""
        at, every = self._at, self._settings.validate_every or self._planned
        overdue = time.perf_counter() - self._saved_at > CHECKPOINT_EVERY_SECONDS
        overdue &= not self._settings.checkpoint_every
        self._check_lease()
        ask = time.perf_counter() - self._asked_at > CLUSTER_CHECK_SECONDS
        flags = [self._ranks.stop_asked, ask, overdue, self._checkpointer.failed]
        mine = [self._loss.item(), self._rows, *flags]
        waits = [0.0] * self._ranks.count
        waits[self._ranks.rank], self._dataloader.waited_seconds = (
            self._dataloader.waited_seconds,
            0,
        )
        loss, rows, stop, ask, overdue, failed, *waits = self._ranks.sum(mine + waits).tolist()
        if ask and self._ranks.asked_by_cluster:
            stop += any(self._ranks.gather(self._ranks.asked_by_cluster()))
            self._asked_at = time.perf_counter()
        self._loss, self._rows = self._loss.zero_(), 0
        if failed:
            self._checkpointer.wait()
        if not math.isfinite(loss):
            raise NotFinite(f"By step {at.step}, the loss")
        self._record(loss / rows, int(rows), max(waits))
        name = self._checkpointer.next_name(at.step)
        if may_validate and (at.step % every == 0 or at.step == self._planned) and self._valid.rows:
            with self._timed("validation"):
                if at.averaged:
                    self._swap_average()
                save |= self._validate(name)
        at.finished = self._finished
        if save or stop or overdue or at.finished:
            with self._timed("checkpoints"):
                self._checkpointer.save(name, self._trained, self._lease, wait=bool(stop))
            self._saved_at = time.perf_counter()
        self._leave_average()
        if stop:
            raise Interrupted(f"Stopped and saved at step {at.step}. Rerun to continue.")

    def _check_lease(self) -> None:
        if self._ranks.first and time.perf_counter() - self._lease_seen > LEASE_CHECK_SECONDS:
            self._lease_seen = time.perf_counter()
            self._lease.check()

    def _record(self, loss: float, rows: int, waited: float) -> None:
        at, seconds = self._at, self._lap("training")
        if at.step - self._first_step > UNTIMED_STEPS or self._planned <= UNTIMED_STEPS:
            at.timed_rows, at.timed_seconds = at.timed_rows + rows, at.timed_seconds + seconds
            at.waited_seconds += waited
        if not at.losses or at.step - at.losses[-1][0] >= self._planned / MOST_LOSSES_KEPT:
            at.losses.append((at.step, loss))
        found = {"loss": loss, "rows_per_second": rows / seconds, "data_wait": waited / seconds}
        self._scalars.add(at.step, {f"train/{name}": value for name, value in found.items()})
        self._update(at.step, f"step {at.step:,}, loss {loss:.4f}, {rows / seconds:,.0f} rows/s")

    def _validate(self, checkpoint: str) -> bool:
        """Scores the validation rows, and says whether the result is the best yet."""
        at, config = self._at, self._model.config
        result = Validation(
            step=at.step, metrics=validate(self._model, self._dataloader, self._valid)
        )
        at.validations.append(result)
        metric = config.monitored
        if result.metrics[str(metric)] is None:  # as where the rows have one class only
            metric = loss_metric(config.data.all_labels[0].kind)
            if len(at.validations) == 1:
                progress.say(f"{config.monitored} is undefined on these rows, so {metric} decides")

        def cost(validation: Validation) -> float:
            return metric.cost(validation.metrics[str(metric)] or 0)

        if is_best := at.best is None or cost(result) < cost(at.best):
            at.best, at.since_best = result.model_copy(update={"checkpoint": checkpoint}), 0
        else:
            at.since_best += 1
            at.rate_scale *= self._settings.plateau_factor
        self._scalars.add(at.step, {f"valid/{k}": value for k, value in result.metrics.items()})
        place = f"Epoch {at.step / self._dataloader.train.steps:.3g}, step {at.step:,}"
        figures = ", ".join(f"{k} {v:.5f}" for k, v in result.metrics.items() if v is not None)
        figures = f"valid {figures}{' *' * is_best}"
        progress.say(f"{place}, {self._at.seconds['training']:.1f} s of training: {figures}")
        if self._on_validation:
            self._on_validation(at.step / self._planned, at.best or result)
        return is_best

    def _lap(self, activity: str) -> float:
        seconds, self._clock = (now := time.perf_counter()) - self._clock, now
        self._at.seconds[activity] = self._at.seconds.get(activity, 0) + seconds
        return seconds

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        yield
        seconds = self._lap(activity)
        if activity == "checkpoints" and not self._finished:
            self._at.timed_seconds += seconds  # a stall is part of training; evaluation is not
