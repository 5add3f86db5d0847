"""Decides which folders clickrank may write in, and whether a running command needs their files.

clickrank takes a folder only while it is empty, and marks it. Even then it deletes only files whose
names have the form that it gives them, so that whatever a user adds later stays.
"""

import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from clickrank.pipeline import storage
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.large_files import VOLUME_ENDING

MARKER = "_clickrank.json"
FIRST_SIGNS = ("lease.json", "prepared/_journal.json", "_journal.json")
"""Format 1 wrote no marker, so its outputs and prepared folders are recognised by these files."""
BUNDLE_VERSION = r"\d{14}[0-9a-f]{8}"
BUNDLE_FILE = r"(head\.onnx|(ids|state)\.bin|tables\.safetensors|_tables/[0-9a-f]{32}\.arrow)"
BUNDLE_FILE += VOLUME_ENDING
BUNDLE_FILES = rf"bundle\.json|{BUNDLE_VERSION}/{BUNDLE_FILE}"

RENEW_EVERY_SECONDS = 60
HOLD_LAPSES_SECONDS = 900

Need = Literal["prepared", "checkpoints"]


def is_ours(folder: str) -> bool:
    for sign in (MARKER, *FIRST_SIGNS):
        with suppress(storage.Damaged):  # another program's file of the same name
            if storage.load(storage.join(folder, sign), storage.Stored):
                return True
    trials = storage.join(folder, "trials")  # all that a format 1 sweep may have written
    return any(is_ours(storage.join(trials, name)) for name in storage.list_names(trials))


def check(folder: str, key: str) -> None:
    """Refuses a folder that is not ours and has files in it.

    Hidden files, such as `.gitkeep`, do not count. `key` is the config key that names the folder,
    for the message.
    """
    # Another job may take the folder while we look into it, so the marker is sought twice.
    if not is_ours(folder) and (other := _any_file(folder)) and not is_ours(folder):
        raise foreign(other, key)


def foreign(file: str, key: str) -> UserError:
    return UserError(f"{key}: {file} was not written by clickrank. Name a new or empty folder.")


def _any_file(folder: str) -> str | None:
    for name in sorted(storage.list_names(folder)):
        if not name.startswith(".") and name != "lost+found":
            uri = storage.join(folder, name)
            if found := uri if storage.find(uri) else _any_file(uri):
                return found
    return None


def mark(folder: str) -> None:
    if not storage.find(uri := storage.join(folder, MARKER)):
        storage.save(uri, storage.Stored())


def outputs_among(entries: list[storage.Entry], root: str) -> list[str]:
    """Returns the outermost of clickrank's own folders below `root`, given a listing of `root`."""
    signs = [f"/{sign}" for sign in (MARKER, *FIRST_SIGNS)]
    found = {e.uri.removesuffix(s) for e in entries for s in signs if e.uri.endswith(s)}
    found = {folder for folder in found if folder.startswith(f"{root}/")}
    return [f for f in sorted(found) if not any(f.startswith(f"{other}/") for other in found)]


def bundle_files(entries: list[storage.Entry]) -> set[str]:
    own = re.compile(f"/({BUNDLE_FILES})$")
    return {entry.uri for entry in entries if own.search(entry.uri)}


@contextmanager
def holding(output: str, need: Need) -> Iterator[None]:
    """Keeps other commands from deleting the output's prepared data or checkpoints meanwhile.

    It is for a command that works without the lease. A hold is a file that a thread rewrites
    regularly, so the hold of a killed process soon lapses.
    """
    uri, ended = storage.join(output, "_holds", f"{need}-{secrets.token_hex(8)}"), threading.Event()

    def renew() -> None:
        while not ended.wait(RENEW_EVERY_SECONDS):
            with suppress(UserError):
                storage.save(uri, storage.Stored())

    storage.save(uri, storage.Stored())
    (thread := threading.Thread(target=renew, name="clickrank-hold", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(UserError):
            storage.delete(uri)


def is_held(output: str, need: Need) -> bool:
    """Says whether a running command holds `need`, and deletes any holds that have lapsed."""
    held = False
    for entry in storage.list_files(storage.join(output, "_holds")):
        if hold := re.fullmatch(r"(\w+)-[0-9a-f]{16}", storage.name_of(entry.uri)):
            if time.time() - entry.modified_ns / 1e9 > HOLD_LAPSES_SECONDS:
                storage.delete(entry.uri)
            else:
                held |= hold[1] == need
    return held
