import os
import subprocess
import sys

import psutil
import pytest

from evaluator.limits import allocation, gpu, sandbox
from evaluator.limits.allocation import allocate_resources
from evaluator.limits.gpu import list_gpus
from evaluator.limits.memory import MemoryMonitor
from evaluator.limits.process import CappedLog
from evaluator.rules.rules import Instance, load_rules
from tests import mock_nvml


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
        monitor = MemoryMonitor(lambda: psutil.Process(tree.pid).children(True), own_shm=False)
        monitor.sample()
        assert 200e6 < monitor.peak < 400e6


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


def test_each_game_sees_one_gpu_and_none_on_a_cpu_instance(nvml):
    nvml({"uuid": "GPU-a"}, {"uuid": "GPU-b", "name": "L4", "memory.total": 23034})
    g4dn = load_rules("full").instance
    with (
        allocate_resources(g4dn, 2) as a,
        allocate_resources(g4dn, 2) as b,
        allocate_resources(g4dn, 3) as c,
    ):
        visible = [allocation.variables()["CUDA_VISIBLE_DEVICES"] for allocation in (a, b, c)]
        assert visible[:2] == ["GPU-a", "GPU-b"] and visible[2] in visible[:2]
        assert "GPU" not in str(a.shortfalls) and "was a L4" in str(b.shortfalls)
        assert "was not monitored" in str(c.shortfalls)
    with allocate_resources(Instance(vcpus=1, memory_gib=1), 1) as allocation:
        assert allocation.variables()["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("visible", "numbers"),
    [
        ("GPU-1a", "1"),
        ("GPU-1A5C,GPU-0", "10"),
        ("2, 0", "20"),
        ("0,7,1", "0"),  # CUDA stops at the first invalid entry.
        ("GPU-", ""),  # It fits more than one GPU.
        ("-1", ""),
        ("", ""),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(nvml, monkeypatch, visible, numbers):
    nvml({}, {}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "".join(card.number for card in list_gpus()) == numbers


def test_a_gpu_that_reports_no_memory_is_used_and_hides_no_other(nvml):
    nvml({"memory.total": None, "memory.used": None}, {"memory.used": 3})
    assert [card.used for card in list_gpus()] == [None, 3 * 2**20]
    with allocate_resources(load_rules("full").instance, 1) as allocation:
        assert allocation.card.number == "0" and allocation.monitor_gpu() is None
        assert "does not report its memory" in str(allocation.shortfalls)


def test_a_lost_gpu_is_left_out_and_the_others_keep_their_numbers(nvml):
    nvml({"lost": True}, {})
    assert [card.number for card in list_gpus()] == ["1"]


def test_a_gpu_is_used_though_its_driver_garbles_its_name_and_refuses_newer_queries(nvml):
    nvml({"name": "\xf8\x95", "no_memory_v2": True, "mig": None})
    (card,) = list_gpus()
    assert (card.name, card.total) == ("GPU of unknown model", 15 * 2**30)
    assert card.used == mock_nvml.RESERVED_MIB * 2**20


def test_a_host_without_the_driver_s_library_has_no_gpu(monkeypatch):
    def load(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr("pynvml.nvmlLib", None)
    monkeypatch.setattr("pynvml.CDLL", load)
    assert list_gpus() == [] and gpu.driver_version() is None


def test_a_mig_device_stands_for_its_gpu(nvml, monkeypatch):
    small = {"uuid": "MIG-0-0", "name": "A100 MIG 1g.10gb", "memory.total": 9728, "memory.used": 6}
    large = small | {"uuid": "MIG-0-1", "name": "A100 MIG 3g.40gb", "memory.total": 40192}
    nvml({"uuid": "GPU-a", "memory.used": None, "mig": [small, None, large]}, {"uuid": "GPU-b"})
    assert [(card.name, card.total / 2**20, card.used) for card in list_gpus()] == [
        ("A100 MIG 1g.10gb", 9728, None),
        ("A100 MIG 3g.40gb", 40192, None),
        ("Tesla T4", 15360, 0),
    ]
    for visible, uuid in {"MIG-0-1": "MIG-0-1", "0": "MIG-0-0", "GPU-a": "MIG-0-0"}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        with allocate_resources(load_rules("full").instance, 1) as allocated:
            assert allocated.variables()["CUDA_VISIBLE_DEVICES"] == uuid
            assert (gpu.driver_version(), gpu.compute_capability(allocated.card)) == (580.65, 7.5)


@pytest.mark.skipif(bool(sandbox.why_unavailable()), reason="no namespaces here")
def test_the_sandbox_shows_only_the_run_s_gpu_even_after_a_boot(tmp_path, monkeypatch, nvml):
    nvml({"uuid": "GPU-a"}, {"uuid": "GPU-b"})
    (devices := tmp_path / "dev").mkdir()
    for name in ("dxg", "nvidia0", "nvidia1", "nvidiactl", "sda"):
        (devices / name).touch()
    for minor, uuid in enumerate(("GPU-b", "GPU-a")):  # Minor numbers need not follow indexes.
        (folder := tmp_path / f"gpus/{minor}").mkdir(parents=True)
        text = f"Model: \t T4\nGPU UUID: \t {uuid}\nBus Type: \t PCIe\nDevice Minor: \t {minor}\n"
        (folder / "information").write_text(text)
    (helper := tmp_path / "nvidia/nvidia-modprobe").write_text(f"#!/bin/sh\n>{devices}/nvidia-uvm")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(helper.parent), prepend=os.pathsep)
    monkeypatch.setattr(gpu, "_DEVICES", devices)
    monkeypatch.setattr(gpu, "_DRIVER", tmp_path)

    def shown(files):
        command = [*sandbox.sandbox_command(devices=files), "ls", "/dev"]
        return set(subprocess.check_output(command, text=True).split())

    added = shown(gpu.device_files(list_gpus()[0])) - shown([])
    assert added == {"dxg", "nvidia1", "nvidiactl", "nvidia-uvm"}
