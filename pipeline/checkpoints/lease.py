"""Keeps two jobs from training into one output: the later one takes over, and the earlier stops."""

import secrets

from clickrank.pipeline import storage
from clickrank.pipeline.errors import UserError

LEASE = "lease.json"


class Lease(storage.Stored):
    """The right to train into an output, held by the job that last wrote its token there.

    Taking the lease never waits, so a killed job cannot block its own rerun. In return, the holder
    must call `check` regularly and before it commits anything, to learn whether a later job has
    taken over.
    """

    output: str
    token: str

    @classmethod
    def take(cls, output: str) -> "Lease":
        lease = cls(output=output, token=secrets.token_hex(4))
        storage.save(lease._uri, lease)
        return lease

    @property
    def _uri(self) -> str:
        return storage.join(self.output, LEASE)

    def check(self) -> None:
        """Raises if another job has taken over."""
        stored = storage.load(self._uri, Lease)
        if stored is None or stored.token != self.token:
            raise UserError(f"Another job has taken over {self.output}, so this one has stopped.")
