"""A running `clickrank serve`."""

from contextlib import contextmanager

import httpx
import psutil

from tests.support import services
from tests.support.runs import CLICKRANK


@contextmanager
def serving(bundle, log, *options):
    port = services.free_port()
    process = services.start(
        [*CLICKRANK, "serve", bundle, "--port", port, "--poll", 0.05, *options], log
    )
    try:
        services.wait_for(lambda: process.poll() is not None or "Serving" in log.read_text())
        assert process.poll() is None, log.read_text()
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
        ) as client:
            client.process = process
            yield client
    finally:
        services.kill_tree(process)


def family_of(client):
    """The server's process, and then its workers."""
    server = psutil.Process(client.process.pid)
    return [server, *server.children()]
