"""A run's best checkpoint to a bundle. It needs torch, for the network, but no ranks."""

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np
import torch

from clickrank.models.layout import Table
from clickrank.models.network import Network
from clickrank.pipeline import large_files, ownership, storage, workspace
from clickrank.pipeline.checkpoints.index import Checkpoint, Checkpoints
from clickrank.pipeline.checkpoints.shards import weight_key
from clickrank.pipeline.config import Config
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.features import counted
from clickrank.pipeline.features.state import STATE, StateIndex
from clickrank.pipeline.preprocessing.fitted import fitted_folder, load_fitted, slots_uri
from clickrank.pipeline.preprocessing.manifest import prepared_folder
from clickrank.pipeline.serving import tables
from clickrank.pipeline.serving.bundle import (
    HEAD,
    IDS,
    MANIFEST,
    TABLES,
    Bundle,
    Origin,
    Precision,
    write_file,
)
from clickrank.pipeline.training.builder import build_network
from clickrank.pipeline.training.figures import training_figures
from clickrank.pipeline.training.onnx_graph import to_onnx

VALUES_AT_ONCE = 16 << 20


def export(
    output: str, target: str, precision: Precision = "fp32", weights: dict[str, float] | None = None
) -> Bundle:
    """`weights` is `serving.weights`. It comes from today's config, and not from the run's."""
    try:
        storage.load(manifest := storage.join(target, MANIFEST), Bundle)
    except storage.Damaged:
        if not _versions(target):  # else it is a bundle, and exporting again mends it
            raise ownership.foreign(manifest, "--to") from None
    Checkpoints(output).latest()  # an output with no model is refused before it is written to
    with ExitStack() as exits:
        with suppress(UserError):  # whoever exports may have the right only to read the output
            exits.enter_context(ownership.holding(output, "checkpoints"))
        return _export(output, target, precision, weights or {})


def _export(output: str, target: str, precision: Precision, weights: dict[str, float]) -> Bundle:
    checkpoints = Checkpoints(output)
    best, index = checkpoints.best(), scores.load_index(output)
    if index.checkpoint != best.name:
        raise UserError(f"{output} has trained on since it was scored. Run `clickrank evaluate`.")
    trained = best.trained
    config = trained.config.model_copy(update={"output": output})
    for label in weights.keys() - trained.layout.labels:
        raise UserError(f"serving.weights: the model in {output} has no label {label!r}.")
    fitted = load_fitted(fitted_folder(config), trained.fitted)

    def rows_of(table: Table) -> Iterator[np.ndarray]:
        step = max(VALUES_AT_ONCE // table.width, 1)
        for first in range(0, table.rows, step):
            stop = min(first + step, table.rows)
            yield checkpoints.read_rows(best, weight_key(table.name), first, stop)

    now = datetime.now(UTC)
    name = f"{now:%Y%m%d%H%M%S}{secrets.token_hex(4)}"
    contents = {
        HEAD: [to_onnx(load_network(checkpoints, best), config.model, trained.layout)],
        IDS: large_files.stream(slots_uri(fitted_folder(config), fitted.key)),
        TABLES: tables.serialize(trained.layout, precision, rows_of),
    }
    encoder, state, beside = _from_the_log(config, trained.encoder)
    contents |= {file: large_files.stream(uri) for file, uri in beside.items()}
    files = {file: write_file(storage.join(target, name, file), c) for file, c in contents.items()}
    if files[IDS].checksum != fitted.checksum:
        raise storage.Damaged(f"{slots_uri(fitted_folder(config), fitted.key)} is damaged.")
    for file, uri in beside.items():
        # A side table is named by its checksum.
        if files[file].checksum not in (state.checksum if state and file == STATE else file):
            raise storage.Damaged(f"{uri} is damaged.")
    events = encoder.for_events(config.features, config.data.all_labels) if state else None
    read_in_training = {*encoder.wanted.names, *encoder.derivation.columns, *encoder.expansion.made}
    encoder = _timed(encoder.for_scoring(config.features), config.data.time)
    saved = storage.find(checkpoints.uri(best.name))
    trained_at = datetime.fromtimestamp(saved.modified_ns / 1e9, UTC) if saved else now
    bundle = Bundle(
        version=name,
        origin=Origin(
            output=output,
            checkpoint=best.name,
            model=config.model.name,
            labels=config.data.all_labels,
            position=config.data.position,
            where=trained.encoder.derivation.where,
            other_columns=sorted(read_in_training - set(encoder.wanted.names)),
            exported=now.isoformat(timespec="seconds"),
            trained=trained_at.isoformat(timespec="seconds"),
            clickrank=version("clickrank"),
        ),
        encoder=encoder,
        fitted=fitted,
        layout=trained.layout,
        calibrations=dict(zip(trained.layout.labels, index.calibrations.values(), strict=True)),
        weights=weights,
        state=state,
        events=events,
        training=training_figures(config, fitted, index),
        precision=precision,
        files=files,
    )
    storage.save(storage.join(target, MANIFEST), bundle)
    _prune(target, name)
    return bundle


def _timed(encoder: Encoder, time: str | None) -> Encoder:
    """Lets a row leave out `data.time` where only its hour or weekday is read: that is now."""
    kinds = {column.kind for column in encoder.columns if time in column.sources}
    derived = encoder.derivation.columns
    in_use = time in derived or any(time in expression.reads for expression in derived.values())
    if encoder.expansion.time or kinds != {"date"} or in_use:
        return encoder
    return encoder.with_expansion(time=time, as_sent=True)


def _from_the_log(
    config: Config, encoder: Encoder
) -> tuple[Encoder, StateIndex | None, dict[str, str]]:
    """The encoder with the run's side tables, its state, and where the files of both are."""
    if not (encoder.expansion.tables or config.features.keys):
        return encoder, None, {}
    if (manifest := workspace.trained_on(config.output)) is None:
        raise storage.Damaged(f"{storage.join(config.output, workspace.TRAINED_ON)} is missing.")
    prepared, state, side_tables = prepared_folder(config), None, manifest.encoder.expansion.tables
    uris = {table.file: storage.join(prepared, table.file) for table in side_tables}
    if manifest.counted:
        state = counted.load_index(prepared, manifest.counted)
        uris[STATE] = counted.state_uri(prepared, manifest.counted)
    return encoder.with_expansion(tables=side_tables), state, uris


def _prune(target: str, newest: str) -> None:
    """Keeps the version before, which a server may still be loading."""
    for old in [name for name in _versions(target) if name < newest][:-1]:
        storage.delete_matching(storage.join(target, old), ownership.BUNDLE_FILE)


def _versions(target: str) -> list[str]:
    return sorted(
        n for n in storage.list_names(target) if re.fullmatch(ownership.BUNDLE_VERSION, n)
    )


def load_network(checkpoints: Checkpoints, checkpoint: Checkpoint) -> Network:
    network = build_network(checkpoint.trained.config.model, checkpoint.trained.layout)
    for key, tensor in network.state_dict().items():
        if tensor.numel():
            stored = checkpoints.read_rows(
                checkpoint, f"network/{key}", 0, len(tensor.reshape(tensor.shape or 1))
            )
            tensor.copy_(torch.from_numpy(stored).reshape(tensor.shape))
    return network.eval().requires_grad_(False)
