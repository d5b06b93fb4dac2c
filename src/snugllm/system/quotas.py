"""This module finds the RAM and the cores that this process may use, which can be far less than the machine has."""

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from snugllm.spec.sizes import GIB, KIB


class _MemoryFiles(NamedTuple):
    """These are the names that one version of cgroups gives to a group's figures of memory."""

    limit: str
    usage: str
    counter_prefix: str  # of the names in memory.stat


# These two tables go by the controller's name, which is empty in cgroups v2.
_MEMORY_FILES = {
    "": _MemoryFiles(limit="memory.max", usage="memory.current", counter_prefix=""),
    "memory": _MemoryFiles(limit="memory.limit_in_bytes", usage="memory.usage_in_bytes", counter_prefix="total_"),
}
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # which hold a quota and its period

# In each of these files of /proc/self, the pattern finds a list of the NUMA nodes that the process is bound to.
_NODE_BINDINGS = {"status": r"Mems_allowed_list:\s*([\d,-]+)", "numa_maps": r"\A\w+ bind[^: ]*:([\d,-]+)"}
_NODE_FREE = re.compile(r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB")

_MOST_OWN = GIB  # The rest is the caller's data, or another model's.


def usable_ram(root: Path = Path("/")) -> int:
    """Return the bytes that this process may still take. File cache counts as free, since the kernel gives it up."""
    limits = [int(psutil.virtual_memory().available), *_cgroup_headroom(root)]
    on_bound_nodes = _free_on_bound_nodes(root)
    if on_bound_nodes is not None:
        limits.append(on_bound_nodes)
    return max(0, min(limits))


def own_ram() -> int:
    """Return the bytes that the process already holds of its allowance in the ledger."""
    memory = psutil.Process().memory_info()
    return int(min(memory.rss - memory.shared, _MOST_OWN))


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that the process may run on or, if they are fewer, those that its quota pays for in full."""
    limits = [len(psutil.Process().cpu_affinity()), *_cgroup_cores(root)]
    return max(1, min(limits))


def installed_gpus(root: Path = Path("/")) -> int:
    """Count the NVIDIA GPUs of this machine or container, with any that CUDA_VISIBLE_DEVICES hides."""
    return len(list((root / "dev").glob("nvidia[0-9]*")))


def pins_little() -> bool:
    """Tell whether this is WSL2, whose GPU driver pins only about 1 GiB of RAM in all."""
    return "microsoft" in platform.uname().release.lower()


def read_system_file(path: Path) -> str:
    """Return the text of a file in /proc or /sys, which is empty if the file cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Yield the bytes that are left under each limit that the process's cgroups have."""
    for controller, files in _MEMORY_FILES.items():
        for folder in _cgroup_folders(root, controller):
            with suppress(ValueError):  # There is no such file, or the limit is "max".
                limit = int(read_system_file(folder / files.limit))
                usage = int(read_system_file(folder / files.usage))
                counters = dict(line.split() for line in read_system_file(folder / "memory.stat").splitlines())
                active_cache = int(counters.get(f"{files.counter_prefix}active_file", 0))
                inactive_cache = int(counters.get(f"{files.counter_prefix}inactive_file", 0))
                yield limit - usage + active_cache + inactive_cache


def _cgroup_cores(root: Path) -> Iterator[int]:
    """Yield the whole cores that each quota of the process's cgroups pays for."""
    for controller, files in _QUOTA_FILES.items():
        for folder in _cgroup_folders(root, controller):
            text = " ".join(read_system_file(folder / name) for name in files)
            with suppress(ValueError):  # There is no such file, or the quota is "max".
                quota, period = text.split()
                if int(quota) > 0:
                    yield int(quota) // int(period)


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """Return the folders of the process's group and of each above it. A container may see its own as the top one."""
    group = Path()
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", maxsplit=2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            break
    top = root / "sys/fs/cgroup" / controller
    return [top / level for level in [group, *group.parents]]


def _free_on_bound_nodes(root: Path) -> int | None:
    """Return the free bytes of the NUMA nodes that a cpuset or `numactl` leaves the process, or None if it has all."""
    folders = {}
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        folders[int(folder.name.removeprefix("node"))] = folder

    nodes = set(folders)
    for name, pattern in _NODE_BINDINGS.items():
        binding = re.search(pattern, read_system_file(root / "proc/self" / name))
        if binding:
            nodes &= _read_node_list(binding[1])
    if not nodes or nodes == set(folders):
        return None

    reports = "".join(read_system_file(folders[node] / "meminfo") for node in nodes)
    return KIB * sum(int(amount) for amount in _NODE_FREE.findall(reports))


def _read_node_list(text: str) -> set[int]:
    """Read a list like `0-2,5`."""
    nodes: set[int] = set()
    for part in text.split(","):
        ends = part.split("-")
        nodes.update(range(int(ends[0]), int(ends[-1]) + 1))
    return nodes
