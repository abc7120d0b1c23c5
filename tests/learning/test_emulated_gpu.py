"""The emulated GPU catches planted faults, so the tests that run on it are able to fail."""

import pytest
import torch

from procgen_kit.learning.execution.gpu import CudaGraph, to_device

ERRORS = {
    "a CPU operand": lambda x: x + torch.ones(4),
    "a layer left on the CPU": lambda x: torch.nn.Linear(4, 1)(x),
    "a CPU tensor changed in place": lambda x: torch.zeros(()).add_(x.sum()),
    "a CPU index of index_select": lambda x: x.index_select(0, torch.arange(2)),
    "a GPU index of a CPU tensor": lambda x: torch.ones(4)[x.long()],
    "tensors joined across devices": lambda x: torch.cat([x, x.cpu()]),
    "NumPy": lambda x: x.numpy(),
    "a CPU generator": lambda x: x.normal_(generator=torch.Generator()),
    "a CPU generator for a new tensor": lambda x: torch.rand(
        1, generator=torch.Generator(), device=0
    ),
    "a wait in a CUDA graph": lambda x: CudaGraph(lambda y: y * y.sum().item(), x),
}
WAITS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.sum() > 0),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "a mask": lambda x: x[x > 0],
    "a list as an index": lambda x: x[[0, 1]],
    "a pageable upload": lambda x: torch.ones(1).to(x.device, non_blocking=True),
    "a blocking upload": lambda x: torch.ones(1).pin_memory().to(x.device),
    "a constant": lambda x: x.new_tensor(1.0),
    "eigh": lambda x: torch.linalg.eigh(x.diag()),
}


@pytest.fixture
def x(emulated_gpu):
    return torch.ones(4, device="cuda")


@pytest.mark.parametrize("fault", ERRORS)
def test_what_cuda_refuses_is_an_error(x, fault):
    with pytest.raises((RuntimeError, TypeError), match=r"device|CUDA"):
        ERRORS[fault](x)


@pytest.mark.parametrize("fault", WAITS)
def test_a_wait_is_recorded_with_its_line_or_refused(x, emulated_gpu, fault):
    WAITS[fault](x)
    assert f"test_emulated_gpu.py:{WAITS[fault].__code__.co_firstlineno}" in emulated_gpu.waits[0]
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[fault](x)


def test_correct_code_gives_the_cpu_s_results_and_is_counted(emulated_gpu):
    weight = torch.arange(4.0, requires_grad=True)
    on_gpu = to_device(weight, torch.device("cuda"))
    total = (on_gpu.view(2, 2).T * torch.tensor(3.0)).sum()
    assert total.is_cuda and emulated_gpu.waits == []
    assert emulated_gpu.launches == {"upload": 1, "mul": 1, "sum": 1}
    total.backward()
    assert weight.grad.is_cpu and weight.grad.tolist() == [3] * 4


def test_a_list_of_tensors_is_one_launch_only_if_the_layouts_match(emulated_gpu):
    first, second = ([torch.ones(2, 2, device="cuda") for _ in range(3)] for _ in range(2))
    torch._foreach_add_(first, second)
    torch._foreach_sub_(first, [each.T for each in second])
    launches = emulated_gpu.launches
    assert (launches["_foreach_add_"], launches["_foreach_sub_"]) == (1, 3)


def test_a_graph_keeps_the_python_values_that_it_captured(x):
    factors = [2]
    graph = CudaGraph(lambda y: y * factors[0], x)
    factors[0] = 5
    assert graph.replay(x * 3).tolist() == [6] * 4


def test_a_fault_planted_in_a_shipped_plugin_stops_training(train, emulated_gpu, monkeypatch):
    def with_cpu_noise(values):
        return values + torch.randn(len(values))

    monkeypatch.setattr("algorithms.batched_ppo.standardized", with_cpu_noise)
    train("config.num_gpus=0", "stop.timesteps_total=64")
    with pytest.raises(RuntimeError, match="same device"):
        train("config.num_gpus=1")
