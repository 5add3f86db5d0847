"""Holds the bundle that is being served, and swaps it when the one at its URI changes."""

import time
from collections.abc import Callable

from clickrank.pipeline import progress
from clickrank.pipeline.features.event_stores import open_store
from clickrank.pipeline.features.live import rehearse
from clickrank.pipeline.jit import INTERPRETED_ITEMS
from clickrank.pipeline.serving.bundle import Bundle, find_bundle
from clickrank.pipeline.serving.scorer import Scorer

POLLS_BEFORE_RETRY = 5


class Follower:
    """Keeps a scorer for the latest good bundle at a URI, so that a server needs no restart.

    A new bundle is loaded and made to score beside the old one, and only then replaces it in a
    single assignment. If anything is wrong with the new bundle, the old one goes on serving and
    `problem` says why.
    """

    def __init__(self, uri: str, threads: int | None = None, state: str | None = None) -> None:
        self._uri, self._threads = uri, threads
        self.store = open_store(state)
        """The live events, which all bundles share so that a swap keeps them."""
        self.scorer = self._warmed(*find_bundle(uri))
        """The scorer in use. Read it once a request, so that a request uses one bundle only."""
        self.problem: str | None = None
        self.on_swap: Callable[[bool], None] = lambda succeeded: None

    def _warmed(self, folder: str, bundle: Bundle) -> Scorer:
        """Proves that the scorer works, on enough rows to compile its loops before any request."""
        scorer = Scorer(folder, bundle, self._threads, store=self.store)
        columns, derived = scorer.encoder.columns, scorer.encoder.derivation.columns
        # "0" is an id, but it might not be what a date or an expression needs.
        others = {c.source for c in columns if c.kind in ("date", "time", "vector")} | set(derived)
        others |= {name for expression in derived.values() for name in expression.reads}
        row: dict[str, str | None] = {c.source: "0" for c in columns if c.source not in others}
        row = dict.fromkeys(scorer.encoder.derivation.needed(scorer.encoder.request)[1]) | row
        scorer.predict([row] * (INTERPRETED_ITEMS + 1))
        if scorer.state:
            rehearse(scorer.state)
        return scorer

    def refresh(self) -> bool:
        """Swaps in the bundle at the URI if it is new. Returns False if it could not be loaded."""
        try:
            folder, bundle = find_bundle(self._uri)
            if bundle.version != self.scorer.bundle.version:
                self.scorer = self._warmed(folder, bundle)
                progress.say(f"Now serving {bundle.version}")
                self.on_swap(True)
            self.problem = None
        except Exception as error:  # whatever is wrong with the new bundle, the old one serves on
            if str(error) != self.problem:
                progress.say(f"Still serving {self.scorer.bundle.version}: {error}")
                self.on_swap(False)
            self.problem = str(error)
        return self.problem is None

    def follow(self, every_seconds: float) -> None:
        while True:
            time.sleep(every_seconds * (1 if self.refresh() else POLLS_BEFORE_RETRY))
