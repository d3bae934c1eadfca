import os

import pytest

from riffle_server.machine import count_cores, memory_limit

GIB = 1 << 30
V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n"
MACHINES = {
    "version 2 in a container": ("0::/\n", {"memory.max": GIB, "cpu.max": "250000 100000"}),
    "version 2, with the limits on a group above": (
        "0::/job/step\n",
        {
            "job/memory.max": GIB,
            "job/cpu.max": "300000 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
        },
    ),
    "version 1 in a container": (
        V1,
        {
            "memory/memory.limit_in_bytes": GIB,
            "cpu,cpuacct/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/cpu.cfs_period_us": 50000,
        },
    ),
}


@pytest.fixture(autouse=True)
def _sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)


def machine(root, groups, files):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": f"{t}\n" for n, t in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("kind", MACHINES)
def test_a_control_group_s_limits_are_followed(tmp_path, kind):
    root = machine(tmp_path, *MACHINES[kind])
    assert (count_cores(root), memory_limit(root)) == (3, GIB)


def test_without_limits_the_machine_and_the_affinity_decide(tmp_path):
    unlimited = {
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for root in (tmp_path / "no cgroups", machine(tmp_path, V1, unlimited)):
        assert (count_cores(root), memory_limit(root)) == (16, physical)
