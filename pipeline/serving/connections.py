"""Limits how many connections a server holds and for how long, and how long it takes to stop.

Uvicorn itself waits for ever for a request's headers, for a client to read, and for shutdown.
"""

import asyncio
import math
import resource
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

SHUTDOWN_SECONDS = 5
"""After SIGTERM, the requests that are under way have this long to finish."""
SPARE_DESCRIPTORS, BACKLOG = 512, 2048
REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: 34\r\n\r\n"
    b'{"detail":"Too many connections."}'
)


class ClientConnection(H11Protocol):
    """A connection that is cut if its client keeps the server waiting.

    A request finds it in its scope's `state`, and says when the server is waiting for the client.
    """

    def __init__(self, owner: "BoundedServer", **given: Any) -> None:
        given["app_state"] = {"connection": self}
        super().__init__(**given)
        self._owner = owner
        self.expires, self.has_replied = math.inf, False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._owner.make_room()
        self.wait_for_client()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.waiting.pop(self, None)
        super().connection_lost(exc)
        self.app_state.clear()  # it refers to this object, whose buffers should go at once

    @property
    def closed(self) -> bool:
        return self.transport.is_closing()

    def wait_for_client(self, seconds: float | None = None) -> None:
        if self in self.connections:
            self.expires = time.monotonic() + (seconds or self._owner.timeout)
            self._owner.waiting[self] = None
            self._owner.waiting.move_to_end(self)

    def work_for_client(self) -> None:
        self._owner.waiting.pop(self, None)

    def cut(self, refuse: bool = False) -> None:
        if refuse and not self.has_replied and not self.closed:
            self.transport.write(REFUSAL)
        self._owner.waiting.pop(self, None)
        self.connections.discard(self)
        self.transport.abort()


class BoundedServer(uvicorn.Server):
    """At the limit on connections, a new one takes the place of the one that has been silent for
    longest. To refuse the new one instead would let idle clients shut `/health` out."""

    def __init__(self, app: ASGIApp, most_connections: int, timeout: float) -> None:
        self.timeout = timeout
        self.waiting: OrderedDict[ClientConnection, None] = OrderedDict()
        """The connections on which the next move is the client's, the longest silent first."""
        descriptors = _allow_descriptors(most_connections + 2 * BACKLOG + SPARE_DESCRIPTORS)
        self._most = min(most_connections, descriptors // 2)

        def connection(**given: Any) -> ClientConnection:
            return ClientConnection(self, **given)

        options: dict[str, Any] = {"loop": "asyncio", "ws": "none", "lifespan": "off"}
        options |= {"log_level": "warning", "access_log": False, "http": connection}
        super().__init__(uvicorn.Config(app, backlog=BACKLOG, **options))

    def make_room(self) -> None:
        while len(self.server_state.connections) > self._most and self.waiting:
            next(iter(self.waiting)).cut(refuse=True)

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        for connection in [found for found in self.waiting if found.expires < now]:
            connection.cut()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(SHUTDOWN_SECONDS, self._cancel_requests)
        loop.call_later(SHUTDOWN_SECONDS + 1, self._cut_connections)
        await super().shutdown(sockets)

    def _cancel_requests(self) -> None:
        for task in self.server_state.tasks:
            task.cancel()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, ClientConnection):
                connection.cut()


def _allow_descriptors(wanted: int) -> int:
    """Raises the limit on open files, which is often 1,024, and gives the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
