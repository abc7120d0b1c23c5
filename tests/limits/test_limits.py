import os
import subprocess
import sys

import pytest

from evaluator.limits import allocation
from evaluator.limits.allocation import allocate_resources
from evaluator.limits.memory import MemoryMonitor
from evaluator.limits.process import CappedLog
from evaluator.rules.rules import Instance, load_rules


@pytest.fixture(autouse=True)
def own_locks(monkeypatch):
    """CPU and GPU locks are host-wide, so the other pytest worker's evaluations may hold them."""
    claim = allocation._claim

    def claim_privately(claims, kind, *rest):
        return claim(claims, f"{os.getpid()}-{kind}", *rest)

    monkeypatch.setattr(allocation, "_claim", claim_privately)


@pytest.mark.parametrize("lines", [3, 60, 5000])
def test_a_log_keeps_its_start_and_end_within_its_size(tmp_path, lines):
    text = "".join(f"line {i} \x1b[31m\n" for i in range(lines)).encode()
    with CappedLog(tmp_path / "log", max_mb=0.001) as log:
        for start in range(0, len(text), 7):
            log.write(text[start : start + 7])
    kept = (tmp_path / "log").read_bytes()
    assert len(kept) <= 1000 and kept[:300] == text[:300] and kept[-300:] == text[-300:]
    assert (kept == text) != (b"bytes left out]" in kept)
    assert log.last_lines(1) == [f"line {lines - 1}  [31m"]


def test_pages_shared_within_a_process_tree_are_counted_once():
    code = "import os; held = b'x' * 200_000_000; os.fork(); os.fork()"
    code += "; os.write(1, b'.'); os.read(0, 1)"
    command = ["sh", "-c", '"$0" -c "$1"; :', sys.executable, code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tree:
        assert tree.stdout.read(4) == b"...."
        assert 200e6 < MemoryMonitor(tree.pid, own_shm=False).sample() < 400e6


def test_parallel_games_get_exclusive_cpus_while_any_are_free():
    instance, cpus = Instance(vcpus=10_000, memory_gib=1e6), os.sched_getaffinity(0)
    with (
        allocate_resources(instance, jobs=1) as whole,
        allocate_resources(instance, jobs=len(cpus)) as extra,
    ):
        assert set(whole.cpus) == cpus and len(extra.cpus) == 1
        assert "shared its CPUs" in str(extra.shortfalls) and "vCPUs" in str(whole.shortfalls)
        assert "less than the instance's" in str(whole.shortfalls)
    if len(cpus) > 1:
        with (
            allocate_resources(instance, jobs=2) as first,
            allocate_resources(instance, jobs=2) as second,
        ):
            assert not set(first.cpus) & set(second.cpus)


def test_each_game_sees_one_gpu_and_none_on_a_cpu_instance(tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho '0, GPU-a, Tesla T4, 15360, 0'; echo '1, GPU-b, L4, 23034, 0'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    g4dn = load_rules("full").instance
    with (
        allocate_resources(g4dn, 3) as a,
        allocate_resources(g4dn, 3) as b,
        allocate_resources(g4dn, 3) as c,
    ):
        visible = [allocation.variables()["CUDA_VISIBLE_DEVICES"] for allocation in (a, b, c)]
        assert visible == ["GPU-a", "GPU-b", "GPU-a"]
        assert "GPU" not in str(a.shortfalls) and "was a L4" in str(b.shortfalls)
        assert "was not monitored" in str(c.shortfalls)
    with allocate_resources(Instance(vcpus=1, memory_gib=1), 1) as allocation:
        assert allocation.variables()["CUDA_VISIBLE_DEVICES"] == ""
