"""Ranks find each other through a store, where rank 0 says at which port it waits for them."""

import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from snugllm.spec.errors import BadInputError, EngineDeadError, as_bad_input
from snugllm.system.site import LOOPBACK, Site

JOINING = timedelta(minutes=5)
_GREETING = struct.Struct("<4sI")  # what a follower sends first: _MARK, and its rank
_MARK = b"snug"
_LEADER_KEY = "leader"  # in the store, for rank 0's address and port


def own_address(site: Site) -> str:
    """Return where this rank listens: at loopback on one node, and else on the interface that leads to rank 0."""
    if site.nodes == 1:
        return LOOPBACK
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface:
        return _address_of(interface)
    with as_bad_input(f"There is no way from here to MASTER_ADDR, {site.host}", OSError):
        family, kind, _, _, address = socket.getaddrinfo(site.host, site.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This sends nothing.
            return str(probe.getsockname()[0])


def _address_of(interface: str) -> str:
    """Return a network interface's address, in IPv4 if it has one."""
    addresses = [each for each in psutil.net_if_addrs().get(interface, ()) if each.family != psutil.AF_LINK]
    if not addresses:
        raise BadInputError(f"GLOO_SOCKET_IFNAME names {interface}, and this machine has no address there.")
    return min(addresses, key=lambda each: each.family).address


def open_store(site: Site, address: str) -> tuple[Store, int]:
    """Return the store and its port. torchrun hosts the store if it has one, and rank 0 does otherwise."""
    torchrun_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if site.port and (site.rank != 0 or torchrun_hosts):
        store = TCPStore(site.host, site.port, timeout=JOINING)
    else:
        # Left to make its own socket, torch would listen on every interface.
        listener = _listen(address, site.port or 0)
        port = listener.getsockname()[1]
        store = TCPStore(address, port, is_master=True, timeout=JOINING, master_listen_fd=listener.detach())
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"snug/{restarts}", store), store.port


def accept_followers(store: Store, site: Site, address: str, check: Callable[[], None]) -> dict[int, socket.socket]:
    """Wait for every other rank, and return their connections by rank. `check` raises if waiting is of no use."""
    if store.check([_LEADER_KEY]):
        raise BadInputError("torchrun's other ranks ended with the model that they served. Launch once for each.")
    connections: dict[int, socket.socket] = {}
    deadline = time.monotonic() + JOINING.total_seconds()
    with _listen(address, 0) as listener:
        port = listener.getsockname()[1]
        store.set(_LEADER_KEY, f"{address} {port}")
        listener.settimeout(0.2)
        missing = set(range(1, site.ranks))
        while missing:
            check()
            if time.monotonic() > deadline:
                raise EngineDeadError(f"Rank {min(missing)} did not reach {address} in {JOINING.seconds} s.")
            with suppress(OSError, struct.error):  # Nobody came, or a stranger did.
                connection, _ = listener.accept()
                connection.settimeout(5)
                mark, rank = _GREETING.unpack(connection.recv(_GREETING.size))
                if mark == _MARK and rank in missing:
                    connections[rank] = _without_delay(connection)
                    missing.remove(rank)
    return dict(sorted(connections.items()))


def reach_leader(store: Store, site: Site) -> socket.socket:
    """Connect to rank 0, and tell it which rank this is."""
    try:
        address, port = store.get(_LEADER_KEY).decode().split()
    except dist.DistError as error:
        raise EngineDeadError("Rank 0 ended, or did not start. Its node's log has the cause.") from error
    try:
        connection = socket.create_connection((address, int(port)), timeout=20)
    except OSError as error:
        raise EngineDeadError(
            f"Cannot reach rank 0 at {address}, port {port}: {error}. On each node, set GLOO_SOCKET_IFNAME to an "
            "interface that the others can reach."
        ) from error
    connection.sendall(_GREETING.pack(_MARK, site.rank))
    return _without_delay(connection)


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def _without_delay(connection: socket.socket) -> socket.socket:
    """Make a connection send small messages at once, and wait for ever when it reads."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
