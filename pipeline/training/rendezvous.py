"""How ranks on several machines find each other, and which network interface they then use."""

import ipaddress
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.errors import Transient
from clickrank.pipeline.training.ranks import peer_failures


def use_interface_of(address: str) -> None:
    """Has gloo listen on the interface with this address, unless the user has named one.

    Left to itself, gloo listens wherever the host's name resolves to. That is often loopback, which
    no other machine can reach.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address.partition("%")[0] == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _route_to(host: str) -> tuple[str, str]:
    """This machine's own address on the route to a host, and that host's. Nothing is sent."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], str(address[0])
    raise Transient(f"There is no route to MASTER_ADDR, which is {host}.")


def torchrun_rendezvous(settings: TrainSettings) -> dict[str, Any]:
    """Meets the other ranks in torchrun's store, and gives the arguments for a process group."""
    with peer_failures():
        timeout = timedelta(seconds=settings.timeout)
        store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_unused_prefix(store, rank, count, settings.timeout), store)
        # On the master itself its name may resolve to loopback, so it asks how the others see it.
        store.set(f"master/{rank}", _route_to(os.environ["MASTER_ADDR"])[1])
        seen = [raw.decode() for raw in store.multi_get([f"master/{n}" for n in range(count)])]
    master = min(seen, key=lambda address: ipaddress.ip_address(address).is_loopback)
    use_interface_of(_route_to(master)[0])
    return {"store": store, "rank": rank, "world_size": count}


def _unused_prefix(store: dist.Store, rank: int, count: int, seconds: float) -> str:
    """Agrees on a prefix for the store's keys that no earlier attempt has used.

    The store outlives a restart, so ranks would dial the addresses of their dead predecessors.
    The restart count will not do for a name, since it differs between nodes.
    """
    deadline, name = time.monotonic() + seconds, secrets.token_hex(8)
    if rank:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
    store.add(f"arrived/{name}", 1)
    while rank == 0 and store.add(f"arrived/{name}", 0) < count:
        if time.monotonic() > deadline:
            raise Transient("Not all ranks have started. Rerun to continue.")
        for asker in store.multi_get([f"asks/{other}" for other in range(1, count)]):
            store.set(f"answer/{asker.decode()}", name)
        time.sleep(0.05)
    return name
