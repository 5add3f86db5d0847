"""Passes TCP connections on to a server on loopback, and can delay each request on the way.

Run as a program, it takes the descriptor of a listening socket, the server's port and the seconds.
"""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support.services import TOOLS, kill_tree

REQUEST_STARTS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")


@contextmanager
def relay(listener, port, delay=0.0):
    """Gives the process, which a test may pause to stall the server."""
    command = [sys.executable, "-m", __name__, *map(str, (listener.fileno(), port, delay))]
    with listener:
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=TOOLS.parent)
    try:
        yield process
    finally:
        kill_tree(process)


async def _pass_on(source, sink, delay):
    with suppress(OSError):
        while data := await source.read(1 << 20):
            if delay and data.startswith(REQUEST_STARTS):
                await asyncio.sleep(delay)
            sink.write(data)
            await sink.drain()
    sink.close()


async def _serve(descriptor, port, delay):
    async def connect(from_client, to_client):
        # asyncio does this only for sockets that it made, and small answers would wait 40 ms.
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        await asyncio.gather(
            _pass_on(from_client, to_server, delay), _pass_on(from_server, to_client, 0)
        )

    server = await asyncio.start_server(connect, sock=socket.socket(fileno=descriptor))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
