"""Deletes the weights and the prepared files that no kept release needs."""

import re
from collections.abc import Iterator
from itertools import islice

from clickrank.pipeline import ownership, storage, workspace
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.config import Config
from clickrank.pipeline.daily.releases import BUNDLE, RELEASE, Release, Releases
from clickrank.pipeline.daily.verdicts import HeldBack
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.features import counted
from clickrank.pipeline.preprocessing.fitted import delete_fitted, fitted_folder
from clickrank.pipeline.preprocessing.manifest import MANIFEST, Manifest, prepared_folder

WITH_WEIGHTS = rf"(days/[^/]+-[0-9a-f]{{6}}-[0-9a-f]{{8}})/({RELEASE}|checkpoints/.*)"


def clean_up(config: Config, releases: Releases, held: list[HeldBack], lease: Lease) -> None:
    """Files are listed before the lease is checked, so none that a later job writes is deleted."""
    output, prepared = config.output, prepared_folder(config)
    # We cannot know what other runs need of a folder that the user has named for sharing.
    own = prepared == storage.join(output, "prepared")
    stored = workspace.stored_files(prepared) if own else set()
    paths = (entry.uri[len(output) + 1 :] for entry in storage.list_files(releases.uri("days")))
    folders = {found[1] for path in paths if (found := re.fullmatch(WITH_WEIGHTS, path))}
    lineage = list(releases.lineage())
    kept, old = lineage[: config.daily.keep_releases], lineage[config.daily.keep_releases :]
    lease.check()
    # The oldest goes first, so that a kill leaves the others in the lineage, to be found again.
    unpublished = sorted(folders - {release.folder for release in lineage})
    for folder in [*(release.folder for release in reversed(old)), *unpublished]:
        _discard(config, releases.uri(folder), kept)
    if own:
        needed = {name for release in kept for name in _needed_by(release)}
        needed |= {name for one in held for file in one.day.files for name in file.stored_names}
        manifests = _manifests(config, [releases.uri(release.folder) for release in kept])
        workspace.delete_unneeded(
            output, prepared, stored, needed.union(*map(workspace.needed_by, manifests))
        )


def _discard(config: Config, folder: str, kept: list[Release]) -> None:
    """Deletes a run's checkpoints, scores, bundle, id map and state. Its reports stay.

    A challenger may have the same id map or state as a kept release, and then those stay too.
    """
    if ownership.is_held(folder, "checkpoints"):
        return
    checkpoints, manifest = Checkpoints(folder), workspace.trained_on(folder)
    storage.delete(storage.join(folder, RELEASE))
    scores.delete(folder)
    storage.delete_matching(storage.join(folder, BUNDLE), ownership.BUNDLE_FILES)
    if manifest and manifest.counted and all(r.counted != manifest.counted for r in kept):
        counted.delete_state(prepared_folder(config), manifest.counted)
    for checkpoint in islice(checkpoints.committed(quiet=True), 1):
        if all(release.fitted != checkpoint.trained.fitted for release in kept):
            delete_fitted(fitted_folder(config), checkpoint.trained.fitted)
    for name in checkpoints.names():
        checkpoints.delete(name)


def _needed_by(release: Release) -> Iterator[str]:
    for segment in [release.held_out, *(s for day in release.days for s in day.rows.segments)]:
        for part in segment.parts:
            yield part.name
            yield from [storage.parent_of(part.counted)] if part.counted else ()
    yield from (name for day in release.days for file in day.files for name in file.stored_names)


def _manifests(config: Config, folders: list[str]) -> list[Manifest]:
    """Those of the given runs, and of any `run` or `sweep` that has used the same output."""
    trials = storage.join(config.output, "trials")
    folders = [
        *folders,
        config.output,
        *(storage.join(trials, n) for n in storage.list_names(trials)),
    ]
    latest = storage.load(storage.join(prepared_folder(config), MANIFEST), Manifest)
    return [manifest for manifest in (latest, *map(workspace.trained_on, folders)) if manifest]
