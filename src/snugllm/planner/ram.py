"""How much RAM this process may still use, which can be far less than the machine has."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from snugllm.spec.sizes import GIB, KIB

# By controller, for cgroups v2 and v1: the files of the limit and the usage, and the start of counters' names.
_CGROUPS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_MOST_OWN = GIB  # The rest is the caller's data, or another model's.
_NODE_FREE = re.compile(r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB")


def usable_ram(root: Path = Path("/")) -> int:
    """File cache counts as free, since the kernel gives it up."""
    return max(0, min(int(psutil.virtual_memory().available), *_cgroup_headroom(root), *_bound_nodes(root), 2**63))


def own_ram() -> int:
    """What the process already holds of its allowance in the ledger."""
    memory = psutil.Process().memory_info()
    return int(min(memory.rss - memory.shared, _MOST_OWN))


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Under the limit of the process's group, and of each above it."""
    memberships = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    groups = {name: Path(path.lstrip("/")) for _, names, path in memberships for name in names.split(",")}
    for controller, (limit, usage, prefix) in _CGROUPS.items():
        group = groups.get(controller, Path())
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with suppress(ValueError):  # no such file, or a limit of "max"
                counters = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                cache = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield int(_read(folder / limit)) - int(_read(folder / usage)) + cache


def _bound_nodes(root: Path) -> Iterator[int]:
    """What is free on the NUMA nodes that a cpuset or `numactl` leaves the process, unless that is all of them."""
    folders = {int(folder.name[4:]): folder for folder in (root / "sys/devices/system/node").glob("node[0-9]*")}
    nodes = set(folders)
    for name, pattern in (("status", r"Mems_allowed_list:\s*([\d,-]+)"), ("numa_maps", r"\A\w+ bind[^: ]*:([\d,-]+)")):
        if found := re.search(pattern, _read(root / "proc/self" / name)):
            runs = [[int(end) for end in run.split("-")] for run in found[1].split(",")]
            nodes &= {node for run in runs for node in range(run[0], run[-1] + 1)}
    if nodes and nodes != set(folders):
        yield KIB * sum(int(size) for node in nodes for size in _NODE_FREE.findall(_read(folders[node] / "meminfo")))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
