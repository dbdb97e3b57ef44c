"""A container's limits, in cgroup files as Linux writes them."""

import pytest

from nnlm import machine
from nnlm.backend.cpu.device import CpuDevice

VERSION_1 = "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n1:name=systemd:/\n0::/\n"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": 100000}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(membership, files):
        for name, content in {"membership": membership.strip(), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return make


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": 200000, **PERIOD}, 2),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, **PERIOD}, 64),
    ],
)
def test_threads_go_by_the_quota(container, membership, files, threads):
    container(membership, files)
    assert CpuDevice().threads == threads


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 1 << 20, "job/step/memory.max": "max"}),
        (VERSION_1, {"memory/docker/a/memory.limit_in_bytes": 1 << 20}),
    ],
)
def test_memory_goes_by_the_limit(container, membership, files):
    container(membership, files)
    with pytest.raises(MemoryError):
        CpuDevice().allocate(2 << 20)
