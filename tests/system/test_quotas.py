import psutil
import pytest

from snugllm.system.quotas import installed_gpus, usable_cores, usable_ram

NODES = {
    f"sys/devices/system/node/node{n}/meminfo": (
        f"Node {n} MemTotal: 99 kB\nNode {n} MemFree: {2**n} kB\nNode {n} Inactive(file): 10 kB\n"
    )
    for n in range(3)
}


def usable(root, files, resource=usable_ram):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return resource(root)


def group(path, limit, used):
    files = {"memory.max": f"{limit}\n", "memory.current": f"{used}\n", "memory.stat": "inactive_file 200\n"}
    return {f"sys/fs/cgroup/{path}/{name}": text for name, text in files.items()}


def test_a_containers_limit_counts_but_its_file_cache_does_not(tmp_path):
    assert usable(tmp_path, group(".", "max", 700)) > 2**20
    assert usable(tmp_path, group(".", 1000, 700)) == 500


def test_so_does_the_limit_of_a_group_above_the_processs_own(tmp_path):
    files = group("slurm", 5000, 4000) | group("slurm/job", "max", 100) | group("other", 1, 1)
    assert usable(tmp_path, files | {"proc/self/cgroup": "0::/slurm/job\n"}) == 1200


def test_the_first_version_of_cgroups(tmp_path):
    counters = {"limit_in_bytes": "900", "usage_in_bytes": "500", "stat": "total_inactive_file 7\n"}
    files = {f"sys/fs/cgroup/memory/job/memory.{name}": text for name, text in counters.items()}
    assert usable(tmp_path, files | {"proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/job\n"}) == 407


@pytest.mark.parametrize(
    ("allowed", "policy", "kib"),
    [("0,2", "default", 25), ("0-2", "bind:1", 12), ("1-2", "bind=static:0-1", 12), ("0-2", "prefer:1", None)],
)
def test_only_the_numa_nodes_that_the_process_is_bound_to_count(tmp_path, allowed, policy, kib):
    own = {"proc/self/status": f"Mems_allowed_list:\t{allowed}\n", "proc/self/numa_maps": f"55d0 {policy} anon=1\n"}
    found = usable(tmp_path, NODES | own)
    assert found == 1024 * kib if kib else found > 2**20


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/slice/unit", {"slice/cpu.max": "300000 100000", "slice/unit/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/docker/id", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu:/\n1:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_cores_are_those_that_a_quota_pays_for(tmp_path, monkeypatch, own, files, cores):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert usable(tmp_path, files | {"proc/self/cgroup": own}, usable_cores) == cores


def test_gpus_are_counted_without_the_drivers_other_files(tmp_path):
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidia11", "nvidiactl", "nvidia-uvm"):
        (tmp_path / "dev" / name).touch()
    assert installed_gpus(tmp_path) == 2
