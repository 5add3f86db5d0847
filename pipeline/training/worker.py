"""What each rank does with a job: build the model, train it, and score the best."""

import time
from contextlib import closing
from typing import Any

from clickrank.pipeline import progress
from clickrank.pipeline.checkpoints.checkpointer import Checkpointer
from clickrank.pipeline.checkpoints.index import Progress, Trained
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.checkpoints.warm_start import warm_start
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.summary import summarize
from clickrank.pipeline.job import Job
from clickrank.pipeline.training.builder import build_layout
from clickrank.pipeline.training.dataloader import DataLoader
from clickrank.pipeline.training.loop import Listener, Trainer
from clickrank.pipeline.training.model import ShardedModel
from clickrank.pipeline.training.optimizers import ramp_steps
from clickrank.pipeline.training.ranks import Ranks, stopping_on_signal
from clickrank.pipeline.training.scoring import scored


def run(job: Job, ranks: Ranks, on_validation: Listener | None = None) -> dict[str, Any] | None:
    """Gives the metrics on the first rank, and None on the others."""
    layout = build_layout(job.config, job.fitted, job.splits.train.impressions)
    model = ShardedModel(job.config, layout, job.splits.train, ranks)
    with closing(DataLoader(job, layout, ranks)) as dataloader:
        return _train_and_score(job, model, dataloader, on_validation)


def _train_and_score(
    job: Job, model: ShardedModel, dataloader: DataLoader, on_validation: Listener | None
) -> dict[str, Any] | None:
    ranks, checkpointer = model.ranks, Checkpointer(model, job.config.output)
    if job.lease:
        with stopping_on_signal(lambda: setattr(ranks, "stop_asked", True)):
            _trainer(job, job.lease, model, dataloader, checkpointer).run(on_validation)
    started = time.perf_counter()
    best = ranks.from_first(checkpointer.stored.best)
    if best.name != checkpointer.holds:
        checkpointer.load(best)
    written = {}
    splits = {"valid": job.splits.valid, "test": job.splits.test}
    splits |= {"whole_day": job.whole_day} if job.whole_day else {}
    for name, split in splits.items():
        reader = dataloader.in_order(split)
        batches = scored(model, dataloader, reader, f"Scoring {name.replace('_', ' ')}", exact=True)
        mine = scores.write(job.config, split, reader.lanes()[ranks.rank][1], batches)
        written[name] = [file for files in ranks.gather(mine) for file in files]
    return summarize(job, best, written, time.perf_counter() - started) if ranks.first else None


def _trainer(
    job: Job, lease: Lease, model: ShardedModel, dataloader: DataLoader, checkpointer: Checkpointer
) -> Trainer:
    resumed = checkpointer.resume()
    if resumed:
        dataloader.train.adjacent_blocks = resumed.trained.adjacent_blocks
    else:
        model.initialise()
        if job.start_from:
            warm_start(job, job.start_from, model, checkpointer)
    ramp = 0 if job.start_from else ramp_steps(model.layout, dataloader.train.steps)
    trained = Trained(
        config=job.config,
        chosen=job.chosen,
        encoder=job.manifest.encoder,
        fitted=job.fitted.key,
        train_identity=job.splits.train.identity,
        valid_identity=job.splits.valid.identity,
        layout=model.layout,
        placements=model.placements,
        kernels=model.kernels,
        adjacent_blocks=dataloader.train.adjacent_blocks,
        progress=resumed.trained.progress if resumed else Progress(ramp_steps=ramp),
    )
    ranks = model.ranks
    progress.say(
        f"Training {job.config.model.name} on {job.splits.train.rows:,} rows: "
        f"{ranks.count} x {ranks.device.type}, {'bf16' if model.bf16 else 'fp32'}, "
        f"{model.kernels} kernels"
    )
    slices = job.config.model.norm_slices or 1
    if job.config.model.batch_norm and slices % ranks.count:
        progress.say(
            f"Batch norm makes the ranks wait for each other in every layer, since {ranks.count} "
            f"does not divide model.norm_slices, which is {slices}."
        )
    return Trainer(model, dataloader, checkpointer, trained, job.splits.valid, lease)
