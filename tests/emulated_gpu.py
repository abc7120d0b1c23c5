"""A GPU for tests: the CPU does the arithmetic, under CUDA's rules for where tensors may be.

Each storage is labelled as being on the GPU, pinned, or neither. A torch function mode gives
labelled tensors CUDA's Python interface, and a dispatch mode checks and counts every operation.
docs/gpu.md lists what this can and cannot show.
"""

import os
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from procgen_kit.learning.execution.operation_count import count_launches, run_operation, tensors_in

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_GPU_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs each of these results: as a number, to size an output, or to check for an error.
_WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"),
}


def _place_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", "host")


def _on_gpu(tensor):
    return _place_of(tensor) == "gpu"


def _placed(result, place):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            tensor.untyped_storage().place = place
    return result


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class EmulatedGpu:
    """Inside `with EmulatedGpu()`, torch has one CUDA device, in the thread that entered it."""

    def __init__(self, capability=(7, 5), has_kernels=True):
        self.capability, self.has_kernels = capability, has_kernels
        self.launches = Counter()
        """Kernels and transfers, by name."""
        self.waits = []
        """Each time that the host waited for the GPU: the cause, and the line of source."""
        self.refuses_waits = False
        self.new_tensors_on_gpu = False
        self.capturing = None
        self.initialised = False

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **self._cuda_functions()))
            # In a CUDA build of torch, optimisers would ask the real driver about graph capture.
            stack.enter_context(
                mock.patch("torch.accelerator.current_accelerator", return_value=None)
            )
            stack.enter_context(_autocast_by_cpu_rules())
            stack.enter_context(_group_by_emulated_device())
            stack.enter_context(_PythonInterface(self))
            # Under a mode entered by `with`, the kit would skip its self-check and CUDA graphs.
            torch._C._push_on_torch_dispatch_stack(_Operations(self))
            stack.callback(torch._C._pop_torch_dispatch_stack, None)
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._undo.close()

    def reset_counts(self):
        self.launches.clear()
        self.waits.clear()

    def launch(self, name, count=1):
        if not self.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for this device")
        self.launches[name] += count

    def wait(self, cause):
        if self.capturing is not None:
            raise RuntimeError(f"CUDA error: {cause} is not permitted while a graph is captured")
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        frame, line = next(
            (frame, line)
            for frame, line in traceback.walk_stack(None)
            if frame.f_globals["__name__"].partition(".")[0] != "torch"
            and frame.f_globals is not globals()
        )
        self.waits.append(f"{cause} at {Path(frame.f_code.co_filename).name}:{line}")

    def transfer(self, source, to_gpu, non_blocking):
        """Only an upload from pinned memory leaves the host free to go on."""
        self.initialised = True
        self.launches["upload" if to_gpu else "download"] += 1
        if not (to_gpu and non_blocking and _place_of(source) == "pinned"):
            self.wait("upload" if to_gpu else "download")

    @contextmanager
    def placing(self, on_gpu):
        """Put the tensors that are made from no other tensor on the GPU, or on the host."""
        before, self.new_tensors_on_gpu = self.new_tensors_on_gpu, on_gpu
        try:
            yield
        finally:
            self.new_tensors_on_gpu = before

    def _cuda_functions(self):
        def visible():
            return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")

        def set_sync_debug_mode(mode):
            self.refuses_waits = mode == "error"

        def capture(graph):
            return mock.patch.object(self, "capturing", graph.operations)

        def nothing(*arguments, **keywords):
            pass

        return {
            "is_available": visible,
            "device_count": lambda: int(visible()),
            "is_initialized": lambda: self.initialised,
            "current_device": lambda: 0,
            "get_device_capability": lambda device=None: self.capability,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_120"],
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
            "synchronize": lambda device=None: self.wait("synchronize"),
            "set_sync_debug_mode": set_sync_debug_mode,
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "CUDAGraph": lambda: _Graph(self),
            "graph": capture,
            "manual_seed_all": nothing,
            **dict.fromkeys(("device", "stream"), nullcontext),
            **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
        }


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, operation, arguments, keywords):
        gpu, name = self.gpu, operation.overloadpacket.__name__
        inputs = tensors_in((arguments, keywords))
        if not (any(map(_on_gpu, inputs)) if inputs else gpu.new_tensors_on_gpu):
            return operation(*arguments, **keywords)
        gpu.initialised = True
        if name == "copy_" and _on_gpu(arguments[0]) != _on_gpu(arguments[1]):
            gpu.transfer(arguments[1], _on_gpu(arguments[0]), any(arguments[2:]))
            return operation(*arguments, **keywords)
        self._check_devices(operation, arguments, keywords, inputs)
        if name in _WAITING:
            gpu.wait("item" if name == "_local_scalar_dense" else name)
        result = _placed(run_operation(operation, arguments, keywords), "gpu")
        if launches := count_launches(operation, arguments):
            gpu.launch(name, launches)
            if gpu.capturing is not None:
                gpu.capturing.append((operation, arguments, keywords, result))
        return result

    def _check_devices(self, operation, arguments, keywords, inputs):
        if keywords.get("generator"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        # A CPU tensor with no dimensions is a number, which a kernel can take as an argument.
        on_host = [each for each in inputs if not _on_gpu(each) and each.dim() and each.numel()]
        if operation.overloadpacket.__name__ in _INDEXING and _on_gpu(arguments[0]):
            if on_host or any(index.dtype == torch.bool for index in tensors_in(arguments[1])):
                self.gpu.wait("indexing")
            return
        written = tensors_in(arguments[:1]) if operation._schema.is_mutable else []
        if on_host or not all(map(_on_gpu, written)):
            raise RuntimeError(f"Expected all tensors to be on the same device in {operation}")


class _PythonInterface(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, keywords = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            emulated = attribute in _GPU_PROPERTIES and _on_gpu(args[0])
            return _GPU_PROPERTIES[attribute] if emulated else func(*args)
        if name in ("to", "cpu", "cuda"):
            return self._convert(name, *args, **keywords)
        if name in ("_parse_to", "device", "Generator"):
            return func(*args, **keywords)
        if name == "pin_memory":
            return _placed(args[0].clone(), "pinned")
        inputs = tensors_in((args, keywords))
        from_gpu = on_gpu = any(map(_on_gpu, inputs))
        if from_gpu and name in ("numpy", "__array__") and not keywords.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu().")
        if from_gpu and name in ("tolist", "numpy", "__repr__", "__reduce_ex__"):
            return func(self._convert("cpu", args[0]), *args[1:], **keywords)
        if from_gpu and name == "__deepcopy__":
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if from_gpu and name == "one_hot":
            return _one_hot(*args, **keywords)
        if (device := keywords.get("device")) is not None:
            on_gpu, keywords = _is_cuda(device), keywords | {"device": CPU}
        if name in _FROM_HOST_DATA:
            return self._convert("cuda" if on_gpu else "cpu", self._from_data(func, args, keywords))
        if keywords.get("pin_memory"):
            return _placed(func(*args, **keywords | {"pin_memory": False}), "pinned")
        if not (on_gpu or from_gpu):
            return func(*args, **keywords)
        with self.gpu.placing(on_gpu):
            result = func(*args, **keywords)
        return result if device is None else _placed(result, "gpu" if on_gpu else "host")

    def _from_data(self, func, args, keywords):
        with self.gpu.placing(on_gpu=False):
            return func(*args, **keywords)

    def _convert(self, method, tensor, *arguments, copy=False, **keywords):
        """`Tensor.to`, `Tensor.cpu` and `Tensor.cuda`."""
        if method != "to":
            arguments = (method,)
        elif arguments and isinstance(other := arguments[0], Tensor):
            arguments = (CUDA if _on_gpu(other) else CPU, other.dtype, *arguments[1:])
        elif arguments and isinstance(arguments[0], int):
            arguments = (CUDA, *arguments[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
        to_gpu = _on_gpu(tensor) if device is None else _is_cuda(device)
        if to_gpu != _on_gpu(tensor):
            tensor, copy = _Transfer.apply(tensor, self.gpu, non_blocking), False
        layout = layout or torch.preserve_format
        return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)


def _one_hot(tensor, num_classes=-1):
    """As on CUDA, where torch skips the range checks that would read the indices on the host."""
    if num_classes == -1:
        num_classes = tensor.max().item() + 1
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)


class _Transfer(torch.autograd.Function):
    """Copies a tensor to the other device, and its gradient back."""

    @staticmethod
    def forward(context, tensor, gpu, non_blocking):
        context.gpu, to_gpu = gpu, not _on_gpu(tensor)
        gpu.transfer(tensor, to_gpu, non_blocking)
        with torch._C._DisableTorchDispatch():
            return _placed(tensor.clone(), "gpu" if to_gpu else "host")

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, context.gpu, False), None, None


class _Graph:
    """Replays the captured operations on the same memory, without running any Python code again."""

    def __init__(self, gpu):
        self.gpu, self.operations = gpu, []

    def replay(self):
        self.gpu.launch("graph")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for operation, arguments, keywords, captured in self.operations:
                result = run_operation(operation, arguments, keywords)
                for memory, value in zip(tensors_in(captured), tensors_in(result), strict=True):
                    memory.copy_(value)


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        """Emulated operations finish at once, so there is nothing to wait for."""


def _autocast_by_cpu_rules():
    """Use the CPU's list of the operations that run in 16 bits. CUDA's list is similar."""

    def on_cpu(function):
        return lambda device_type="cpu", *arguments, **named: function("cpu", *arguments, **named)

    names = ("autocast", "is_autocast_enabled", "get_autocast_dtype")
    return mock.patch.multiple(torch, **{name: on_cpu(getattr(torch, name)) for name in names})


def _group_by_emulated_device():
    """Patch the C++ function from which optimisers and gradient clipping learn the device."""
    group = torch._C._group_tensors_by_device_and_dtype

    def relabelled(*arguments):
        groups = group(*arguments).items()
        return {(lists[0][0].device, dtype): (lists, rows) for (_, dtype), (lists, rows) in groups}

    return mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", relabelled)
