"""Holds the bundle that is being served, and swaps it when the one at its URI changes."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import IO, TYPE_CHECKING

from clickrank.pipeline import large_files, progress
from clickrank.pipeline.container import cores
from clickrank.pipeline.features.event_stores import EventStore, StoreDown, open_store
from clickrank.pipeline.serving.answers import Answer, answer
from clickrank.pipeline.serving.bundle import Bundle, find_bundle, private_copies

if TYPE_CHECKING:
    from clickrank.pipeline.serving.scorer import Scorer

POLLS_BEFORE_RETRY = 5

Files = Mapping[str, IO[bytes]]


def warmed(bundle: Bundle, files: Files, threads: int | None, store: EventStore) -> "Scorer":
    """A scorer that has scored. A server with workers need not import ONNX Runtime itself."""
    from clickrank.pipeline.serving.scorer import Scorer

    mapped = {name: large_files.mapped(file) for name, file in files.items()}
    scorer = Scorer("", bundle, threads, store=store, files=mapped)
    scorer.warm_up()
    return scorer


class Follower:
    """Serves the latest good bundle at a URI, so that a server needs no restart.

    A new bundle is copied, checked and made to score beside the old one, and only then replaces it.
    If anything is wrong with the new bundle, the old one goes on serving and `problem` says why.
    This class scores on threads of its own process, and `WorkerPool` in processes.
    """

    bundle: Bundle
    scorer: "Scorer"
    """The scorer in use. Read it once a request, so that a request uses one bundle only."""

    def __init__(
        self,
        uri: str,
        threads: int | None = None,
        state: str | None = None,
        max_state_bytes: float = math.inf,
    ) -> None:
        self._uri, self._threads, self._files = uri, threads, dict[str, IO[bytes]]()
        self.store = open_store(state, max_state_bytes)
        """The live events, which all bundles share so that a swap keeps them."""
        self.problem: str | None = None
        self.on_swap: Callable[[bool], None] = lambda succeeded: None
        self.store_problem: str | None = None
        """Why the live events could not be read, the last time that a request tried."""
        self._swap(*find_bundle(uri))
        try:
            if self.bundle.state:  # so that /ready tells the truth before the first request
                self.store.read([b"clickrank"])
        except StoreDown as error:
            self.store_problem = str(error)

    @property
    def capacity(self) -> int:
        """How many requests it scores at once."""
        return cores()

    @property
    def processes(self) -> list[int | None]:
        """The id of each worker, or None while it is being started again."""
        return []

    def _swap(self, folder: str, bundle: Bundle) -> None:
        unneeded = files = private_copies(folder, bundle)
        try:
            self._load(bundle, files)
            self._files, unneeded = files, self._files
        finally:
            for file in unneeded.values():
                file.close()

    def _load(self, bundle: Bundle, files: Files) -> None:
        self.scorer, self.bundle = warmed(bundle, files, self._threads, self.store), bundle

    async def answer(self, path: str, body: list[bytes], max_rows: int, max_bytes: int) -> Answer:
        whole = b"".join(body)
        return await asyncio.to_thread(answer, self.scorer, path, whole, max_rows, max_bytes)

    def refresh(self) -> bool:
        """Swaps in the bundle at the URI if it is new. Returns False if it could not be loaded."""
        try:
            folder, bundle = find_bundle(self._uri)
            if bundle.version != self.bundle.version:
                self._swap(folder, bundle)
                progress.say(f"Now serving {bundle.version}")
                self.on_swap(True)
            self.problem = None
        except Exception as error:  # whatever is wrong with the new bundle, the old one serves on
            if str(error) != self.problem:
                progress.say(f"Still serving {self.bundle.version}: {error}")
                self.on_swap(False)
            self.problem = str(error)
        return self.problem is None

    def follow(self, every_seconds: float) -> None:
        while True:
            time.sleep(every_seconds * (1 if self.refresh() else POLLS_BEFORE_RETRY))

    def close(self) -> None:
        """Ends any workers."""
