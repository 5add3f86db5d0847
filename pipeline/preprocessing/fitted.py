"""Describes what was fitted on the training rows, and says where its files are stored."""

import numpy as np
import xxhash

from clickrank.models.links import Link
from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.large_files import VOLUME_ENDING
from clickrank.pipeline.preprocessing.fields import Fields
from clickrank.pipeline.preprocessing.id_map import TableMap
from clickrank.pipeline.preprocessing.outcomes import Positions

SHARED_FITS = "_fitted"
"""The subfolder for fits in a shared folder of prepared data. It also marks the folder as shared.
"""
KEY = "[0-9a-f]{16}"


class Fitted(storage.Stored):
    """What preprocessing learnt from the training rows: number statistics and the id map's layout.

    A model's weights make sense only with the fit that they were trained with, so checkpoints name
    it by its key and bundles carry a copy. The id map's slots can take many gigabytes, so they are
    in a file of their own, and this document holds only their number and checksum.
    """

    key: str
    """A digest of all that the fit depends on, so that an equal fit is found and reused."""
    follows: str | None = None
    """After a refit, the key of the earlier id map, whose ids keep their table rows in this one."""
    fields: Fields
    links: dict[str, Link] = {}
    """For each label. One plain label needs none."""
    positions: Positions | None = None
    tables: dict[str, TableMap]
    slots: int
    checksum: str
    seen_missing: list[str] | None = None
    """The features that were missing in some training row, of this fit or of one that it follows.

    A caller may leave those out. It is None in a fit of format 1, which did not record them.
    """

    def verify(self, slots: np.ndarray, uri: str) -> None:
        if xxhash.xxh3_128_hexdigest(slots.view(np.uint8).data) != self.checksum:
            raise storage.Damaged(f"The id map {uri} is damaged: its checksum is wrong.")


def fitted_folder(config: Config) -> str:
    """Returns the folder for fits. Runs that share prepared data share the fits on it too."""
    shared = config.data.prepared
    return storage.join(shared, SHARED_FITS) if shared else storage.join(config.output, "fitted")


def fitted_uri(folder: str, key: str) -> str:
    return storage.join(folder, key, "fitted.json")


def slots_uri(folder: str, key: str) -> str:
    return storage.join(folder, key, "ids.bin")


def promotions_uri(folder: str, key: str, table: int) -> str:
    """Names the file of a table's rows that a refit gave to new ids, each with its shared row."""
    return storage.join(folder, key, f"promotions-{table}.bin")


def load_fitted(folder: str, key: str) -> Fitted:
    fitted = storage.load(fitted_uri(folder, key), Fitted)
    if fitted is None:
        raise storage.Damaged(f"{fitted_uri(folder, key)} is missing.")
    return fitted


def delete_fitted(folder: str, key: str) -> None:
    own = rf"fitted\.json|ids\.bin{VOLUME_ENDING}|promotions-\d+\.bin"
    storage.delete_matching(storage.join(folder, key), own)
