"""Decides which requests a server takes, so that its memory is bounded by its limits."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from hmac import compare_digest
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clickrank.pipeline.serving.answers import Answer, refusal

TOKEN = "CLICKRANK_EVENTS_TOKEN"
SCORING = ("/predict", "/rank", "/events")
SMALL_BYTES = 64 << 10
"""Any connection may buffer this much, so a body or a reply needs room only if it is larger."""
SPARE_BODIES = 6
"""There is room for a body of the largest size for each worker, and for this many more."""
SILENCE_SHARE, QUEUE_SHARE, SCORING_SHARE = 1 / 6, 1 / 3, 2
"""As shares of the timeout: the longest gap in a body, wait for a worker, and time to score."""
SECONDS_A_DISCARDED_CHUNK = 0.0005
"""Refused bodies are read no faster than this, all together, which leaves the CPU for scoring."""
JSON = re.compile(rb"\s*application/([^;\s]+\+)?json\s*(;|$)", re.IGNORECASE)
BUSY = "The server is busy. Try again shortly."


def is_heavy(body: list[bytes], max_bytes: int) -> bool:
    """A parsed body can take 30 times its size. So only half of the workers take those over a
    quarter of the limit, which also keeps the others free for ordinary requests."""
    return 4 * sum(map(len, body)) > max_bytes


class Limits(NamedTuple):
    rows: int = 10_000
    body_bytes: int = 16_000_000
    queue: int = 128
    connections: int = 1000
    timeout: float = 30
    """The seconds that a client has for its headers, for its body, and to read the reply."""


class Refused(Exception):
    def __init__(self, status: int, detail: str) -> None:
        self.answer = refusal(status, detail)


def response_to(answer: Answer) -> Response:
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(answer.status)
    return Response(answer.body, answer.status, headers, "application/json")


class Admission:
    """The queue of requests for the workers, and the room for their bodies."""

    def __init__(self, limits: Limits, capacity: int) -> None:
        self.limits, self._capacity = limits, capacity
        self._turns = asyncio.Semaphore(capacity)
        self._heavy_turns = asyncio.Semaphore(max(capacity // 2, 1))
        self._room = (capacity + SPARE_BODIES) * max(limits.body_bytes, SMALL_BYTES)
        self.requests = self.held_bytes = self.discarding = 0
        """The requests that wait or are being scored, and the bytes of large bodies and replies."""

    def check(self, more_bytes: int = 0) -> None:
        """A body may take half of the free room, so that large ones leave some for smaller ones."""
        full = self.requests >= self._capacity + self.limits.queue
        if full or 2 * more_bytes > self._room - self.held_bytes:
            raise Refused(503, BUSY)

    async def in_turn(
        self, work: Callable[[], Awaitable[Answer]], is_wanted: Callable[[], bool], heavy: bool
    ) -> Answer:
        """Does the work once a worker is free, unless its client has given up by then."""
        first = self._heavy_turns if heavy else nullcontext()
        self.check()
        self.requests, detail = self.requests + 1, BUSY
        try:
            wait = asyncio.timeout(QUEUE_SHARE * self.limits.timeout)
            async with wait as limit, first, self._turns:
                if is_wanted():
                    seconds = SCORING_SHARE * self.limits.timeout
                    limit.reschedule(asyncio.get_running_loop().time() + seconds)
                    detail = f"The request was not scored in {seconds:g} s."
                    return await work()
        except TimeoutError:
            pass
        finally:
            self.requests -= 1
        raise Refused(503, detail)


class Exchange:
    """One request and its reply, with the room that they hold."""

    def __init__(self, admission: Admission, scope: Scope, receive: Receive, send: Send) -> None:
        self._admission, self._limits = admission, admission.limits
        self._receive, self._send = receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._connection = scope.get("state", {}).get("connection")
        self._chunked = b"transfer-encoding" in self.headers
        self._declared = 0 if self._chunked else int(self.headers.get(b"content-length", 0))
        self._unread, self._unended = self._chunked or self._declared > 0, False
        self._held, self._seconds_left = 0, self._limits.timeout
        self.status: int | None = None
        self._replied(False)

    @property
    def is_wanted(self) -> bool:
        return not (self._connection and self._connection.closed)

    def _replied(self, replied: bool) -> None:
        if self._connection:
            self._connection.has_replied = replied

    def _wait_for_client(self) -> None:
        if self._connection:
            self._connection.wait_for_client()

    def hold(self, size: int) -> None:
        self._admission.held_bytes += size - self._held
        self._held = size

    async def _chunk(self) -> bytes:
        self._wait_for_client()
        started = time.monotonic()
        async with asyncio.timeout(min(SILENCE_SHARE * self._limits.timeout, self._seconds_left)):
            message = await self._receive()
        self._seconds_left -= time.monotonic() - started
        self._unread = message.get("more_body", False)
        return message.get("body", b"")

    def _admit(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refused(413, f"The body is over the limit of {self._limits.body_bytes:,} bytes.")
        self._admission.check(size - self._held if size > SMALL_BYTES else 0)

    async def body(self) -> list[bytes]:
        """Reads the body, if its declared length fits, and as long as its real one does.

        It takes its room only once it has proved large, so a client that stalls at once holds none.
        """
        self._admit(self._declared)
        chunks, size = [bytearray()], 0
        try:
            while self._unread:
                size += len(chunk := await self._chunk())
                if (expected := max(size, self._declared)) > self._held:
                    self._admit(expected)
                    self.hold(expected if size > SMALL_BYTES else 0)
                # A client may send a byte at a time, and each would take an object of its own.
                if len(chunks[-1]) > SMALL_BYTES:
                    chunks.append(bytearray())
                chunks[-1] += chunk
        except TimeoutError:
            self._seconds_left = 0
            raise Refused(408, "The body did not arrive in time.") from None
        if self._connection:
            self._connection.work_for_client()
        return chunks  # type: ignore[return-value]

    async def send(self, message: Message) -> None:
        """Sends the reply at once, but leaves it to `end` to say that it is complete."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._replied(True)
            self._wait_for_client()
            if self._unread and (self._seconds_left <= 0 or b"expect" in self.headers):
                message["headers"] = [*message["headers"], (b"connection", b"close")]
        else:
            size = len(message.get("body", b""))
            self.hold(size if size > SMALL_BYTES else 0)
            self._unended = self._unread or size > SMALL_BYTES
            message = {**message, "more_body": self._unended or message.get("more_body", False)}
        await self._send(message)

    async def end(self) -> None:
        """Discards the rest of the body, and waits until the client has taken the reply.

        Most clients read nothing until they have sent it all. If the connection were closed before
        that, they would see it break, and not the refusal.
        """
        admission = self._admission
        admission.discarding += 1
        try:
            while self._unread:
                await self._chunk()
                if self._connection and self._unread:
                    self._connection.flow.pause_reading()
                    await asyncio.sleep(SECONDS_A_DISCARDED_CHUNK * admission.discarding)
                    self._seconds_left -= SECONDS_A_DISCARDED_CHUNK
        except TimeoutError:
            if self._connection:
                self._connection.transport.close()
            return
        finally:
            admission.discarding -= 1
        if self._unended:
            await self._send({"type": "http.response.body"})
        self._replied(False)


class AdmissionMiddleware:
    """ASGI middleware that reads the body of a request to be scored only if it is admitted.

    It leaves the body and the exchange in the scope, and reports each request to `on_reply`.
    """

    def __init__(
        self,
        app: ASGIApp,
        admission: Admission,
        on_reply: Callable[[str, int, float], None],
        token: str | None,
        public: bool,
    ) -> None:
        self._app, self._admission, self._on_reply = app, admission, on_reply
        self._token, self._public = token, public

    def _check_token(self, headers: dict[bytes, bytes]) -> None:
        """Whoever can send events can move every score, so off loopback that takes the token."""
        if self._token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not compare_digest(given, self._token.encode()):
                raise Refused(401, "/events needs the header `Authorization: Bearer TOKEN`.")
        elif self._public:
            detail = f"Off loopback, /events needs a token. Start the server with {TOKEN} set."
            raise Refused(403, detail)

    async def _serve(self, scope: Scope, receive: Receive, exchange: Exchange) -> None:
        headers = exchange.headers
        if scope["path"] == "/events":
            self._check_token(headers)
        if scope["path"] in SCORING and scope["method"] == "POST":
            if headers.get(b"content-encoding", b"identity").lower() != b"identity":
                raise Refused(415, "The body must not be compressed.")
            # A web page can send any other type to a server on loopback without asking first.
            if not JSON.match(headers.get(b"content-type", b"")):
                raise Refused(422, "body: send JSON, with `Content-Type: application/json`.")
            scope = {**scope, "body": await exchange.body(), "exchange": exchange}
        await self._app(scope, receive, exchange.send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, refused = time.perf_counter(), None
        exchange = Exchange(self._admission, scope, receive, send)
        try:
            with suppress(asyncio.CancelledError):  # the server is stopping, and has cut it short
                try:
                    await self._serve(scope, receive, exchange)
                except Refused as error:
                    refused = error.answer
                except asyncio.CancelledError:
                    refused = refusal(503, "The server is stopping.")
                if refused and exchange.status is None:
                    await response_to(refused)(scope, receive, exchange.send)
                self._on_reply(scope["path"], exchange.status or 0, time.perf_counter() - started)
                await exchange.end()
        finally:
            exchange.hold(0)
