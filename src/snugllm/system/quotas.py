"""The RAM and cores that this process may use, which can be far less than the machine has."""

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from snugllm.spec.sizes import GIB, KIB

# By controller, for cgroups v2 and v1: the files of the limit and the usage, and the start of counters' names.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_MOST_OWN = GIB  # The rest is the caller's data, or another model's.
_NODE_FREE = re.compile(r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB")


def usable_ram(root: Path = Path("/")) -> int:
    """File cache counts as free, since the kernel gives it up."""
    return max(0, min(int(psutil.virtual_memory().available), *_cgroup_headroom(root), *_bound_nodes(root), 2**63))


def own_ram() -> int:
    """What the process already holds of its allowance in the ledger."""
    memory = psutil.Process().memory_info()
    return int(min(memory.rss - memory.shared, _MOST_OWN))


def usable_cores(root: Path = Path("/")) -> int:
    """Those that the process may run on, or as many as its quota pays for in full."""
    return max(1, min([len(psutil.Process().cpu_affinity()), *_cgroup_cores(root)]))


def pins_little() -> bool:
    """Whether this is WSL2, whose GPU driver pins only about 1 GiB of RAM in all."""
    return "microsoft" in platform.uname().release.lower()


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for controller, (limit, usage, prefix) in _MEMORY_FILES.items():
        for folder in _cgroups(root, controller):
            with suppress(ValueError):  # no such file, or a limit of "max"
                counters = dict(line.split() for line in read_system_file(folder / "memory.stat").splitlines())
                cache = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield int(read_system_file(folder / limit)) - int(read_system_file(folder / usage)) + cache


def _cgroup_cores(root: Path) -> Iterator[int]:
    for controller, files in _QUOTA_FILES.items():
        for folder in _cgroups(root, controller):
            with suppress(ValueError):
                quota, period = (int(word) for name in files for word in read_system_file(folder / name).split())
                if quota > 0:
                    yield quota // period


def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of the process's group and of each above it. A container may see its own as the top one."""
    memberships = (line.split(":", 2) for line in read_system_file(root / "proc/self/cgroup").splitlines())
    group = Path(next((path.lstrip("/") for _, names, path in memberships if controller in names.split(",")), ""))
    return [root / "sys/fs/cgroup" / controller / level for level in (group, *group.parents)]


def _bound_nodes(root: Path) -> Iterator[int]:
    """What is free on the NUMA nodes that a cpuset or `numactl` leaves the process, unless that is all of them."""
    folders = {int(folder.name[4:]): folder for folder in (root / "sys/devices/system/node").glob("node[0-9]*")}
    nodes = set(folders)
    for name, pattern in (("status", r"Mems_allowed_list:\s*([\d,-]+)"), ("numa_maps", r"\A\w+ bind[^: ]*:([\d,-]+)")):
        if found := re.search(pattern, read_system_file(root / "proc/self" / name)):
            runs = [[int(end) for end in run.split("-")] for run in found[1].split(",")]
            nodes &= {node for run in runs for node in range(run[0], run[-1] + 1)}
    if nodes and nodes != set(folders):
        reports = "".join(read_system_file(folders[node] / "meminfo") for node in nodes)
        yield KIB * sum(map(int, _NODE_FREE.findall(reports)))


def read_system_file(path: Path) -> str:
    """The text of a file in /proc or /sys, which is empty if the file cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
