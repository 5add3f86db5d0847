import os
import socket
import threading
from ipaddress import ip_address

import uvicorn

from clickrank.pipeline import progress
from clickrank.pipeline.config.load import checked_uri
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.http import TOKEN, create_app


def main(
    path: str,
    host: str,
    port: int,
    max_rows: int,
    max_body_bytes: int,
    poll_seconds: float,
    threads: int | None,
    state: str | None = None,
) -> None:
    follower = Follower(checked_uri(path), threads, state)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # asyncio sets this only on sockets that it made. Without it, each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    public, token = (
        not ip_address(listener.getsockname()[0]).is_loopback,
        os.getenv(TOKEN, "").strip(),
    )
    app = create_app(follower, max_rows, max_body_bytes, token, public)
    if public and not token and follower.scorer.live:
        progress.say(f"Warning: /events is closed, since this is not loopback and {TOKEN} is unset")
    threading.Thread(target=follower.follow, args=(poll_seconds,), daemon=True).start()
    version, port = follower.scorer.bundle.version, listener.getsockname()[1]
    progress.say(f"Serving {version} at http://{host}:{port}")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
