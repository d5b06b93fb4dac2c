"""How ranks find each other: through a store, where rank 0 says at which port it waits for them."""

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
_GREETING = struct.Struct("<4sI")  # and the rank
_MARK, _LEADER = b"snug", "leader"


def own_address(site: Site) -> str:
    """Where this rank listens: on one node at loopback, and else on the interface that leads to rank 0's node."""
    if site.nodes == 1:
        return LOOPBACK
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        found = [each for each in psutil.net_if_addrs().get(name, ()) if each.family != psutil.AF_LINK]
        if not found:
            raise BadInputError(f"GLOO_SOCKET_IFNAME names {name}, and this machine has no address there.")
        return min(found, key=lambda each: each.family).address
    with as_bad_input(f"There is no way from here to MASTER_ADDR, {site.host}", OSError):
        family, kind, _, _, address = socket.getaddrinfo(site.host, site.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This sends nothing.
            return str(probe.getsockname()[0])


def open_store(site: Site, address: str) -> tuple[Store, int]:
    """With its port. It is torchrun's, or else rank 0's, which left to torch would listen on every interface."""
    if site.port and (site.rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
        store = TCPStore(site.host, site.port, timeout=JOINING)
    else:
        listener = _listen(address, site.port or 0)
        port = listener.getsockname()[1]
        store = TCPStore(address, port, is_master=True, timeout=JOINING, master_listen_fd=listener.detach())
    return PrefixStore(f"snug/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), store.port


def accept_followers(store: Store, site: Site, address: str, check: Callable[[], None]) -> dict[int, socket.socket]:
    """By rank. `check` raises if there is no use in waiting."""
    if store.check([_LEADER]):
        raise BadInputError("torchrun's other ranks ended with the model that they served. Launch once for each.")
    connections: dict[int, socket.socket] = {}
    deadline = time.monotonic() + JOINING.total_seconds()
    with _listen(address, 0) as listener:
        store.set(_LEADER, f"{address} {listener.getsockname()[1]}")
        listener.settimeout(0.2)
        while missing := set(range(1, site.ranks)) - connections.keys():
            check()
            if time.monotonic() > deadline:
                raise EngineDeadError(f"Rank {min(missing)} did not reach {address} in {JOINING.seconds} s.")
            with suppress(OSError, struct.error):  # Nobody came, or a stranger did.
                connection, _ = listener.accept()
                connection.settimeout(5)
                mark, rank = _GREETING.unpack(connection.recv(_GREETING.size))
                if mark == _MARK and rank in missing:
                    connections[rank] = _prompt(connection)
    return dict(sorted(connections.items()))


def reach_leader(store: Store, site: Site) -> socket.socket:
    try:
        address, port = store.get(_LEADER).decode().split()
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
    return _prompt(connection)


def _listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def _prompt(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
