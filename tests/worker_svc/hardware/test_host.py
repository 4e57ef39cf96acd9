import pytest

from worker_svc.hardware.host import available_ram_bytes, count_fast_cores, usable_cores

CGROUP_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "800",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "900",
    "sys/fs/cgroup/pod/memory.stat": "anon 400\nactive_file 200\ninactive_file 300",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
CGROUP_1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 200\ntotal_inactive_file 300",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [CGROUP_1, CGROUP_2])
def test_a_containers_limits_bind_and_its_file_cache_counts_as_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (available_ram_bytes(tmp_path), usable_cores(tmp_path)) == (600, 1)


def write_cpus(root, cores, atoms=""):
    """Each core is its list of logical CPUs, and its capacity."""
    for siblings, capacity in cores:
        for cpu in siblings:
            folder = root / f"sys/devices/system/cpu/cpu{cpu}"
            (folder / "topology").mkdir(parents=True)
            (folder / "topology/thread_siblings_list").write_text(",".join(map(str, siblings)))
            (folder / "cpu_capacity").write_text(f"{capacity}\n")
    if atoms:
        (root / "sys/devices/cpu_atom").mkdir()
        (root / "sys/devices/cpu_atom/cpus").write_text(f"{atoms}\n")


def test_intels_efficiency_cores_and_hyperthreads_get_no_threads(tmp_path, monkeypatch):
    performance = [((cpu, cpu + 1), 1024) for cpu in range(0, 16, 2)]
    write_cpus(tmp_path, performance + [((cpu,), 1024) for cpu in range(16, 32)], atoms="16-31")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(32)))
    assert usable_cores(tmp_path) == 8
    assert count_fast_cores(range(4), tmp_path) == 2
    assert count_fast_cores(range(16, 20), tmp_path) == 4  # it may use no others


def test_arms_small_cores_get_no_threads(tmp_path):
    capacities = [718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024]
    write_cpus(tmp_path, [((cpu,), capacity) for cpu, capacity in enumerate(capacities)])
    assert count_fast_cores(range(20), tmp_path) == 10
