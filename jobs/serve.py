import os
import signal
import socket
import sys
import threading
from contextlib import closing
from ipaddress import ip_address

from clickrank.pipeline import progress
from clickrank.pipeline.config.load import checked_uri
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.serving.admission import TOKEN, Limits
from clickrank.pipeline.serving.connections import BoundedServer
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.http import create_app
from clickrank.pipeline.serving.pool import WorkerPool, default_workers


def main(
    path: str,
    host: str,
    port: int,
    limits: Limits,
    poll_seconds: float,
    threads: int | None,
    workers: int | None,
    state: str | None,
    max_state_bytes: float,
) -> None:
    # As a container's first process it would ignore SIGTERM while it loads. Uvicorn takes the
    # signal over, and raises it again once the last request is done.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uri, given = checked_uri(path), (threads, state, max_state_bytes)
    workers = default_workers() if workers is None else workers
    with closing(
        WorkerPool(uri, workers, *given) if workers else Follower(uri, *given)
    ) as follower:
        listener = _listen(host, port)
        address, port = listener.getsockname()[:2]
        public, token = not ip_address(address).is_loopback, os.getenv(TOKEN, "").strip()
        app = create_app(follower, limits.rows, limits.body_bytes, token, public, limits)
        if public and not token and follower.bundle.state:
            progress.say(
                f"Warning: /events is closed, since this is not loopback and {TOKEN} is unset"
            )
        threading.Thread(target=follower.follow, args=(poll_seconds,), daemon=True).start()
        progress.say(f"Serving {follower.bundle.version} at http://{host}:{port}")
        BoundedServer(app, limits.connections, limits.timeout).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # asyncio sets this only on sockets that it made. Without it, each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
