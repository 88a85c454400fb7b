"""Two pretend GPUs, with which a CPU runs the CUDA branches of the code.

A tensor "on a GPU" is a CPU tensor whose storage carries the GPU's index. Mixing devices fails, as
it does with CUDA, and each wait for a GPU is counted. NCCL, races between streams, memory use and
compilation are not modelled.
"""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._pytree import tree_leaves

COUNT = 2
READS_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"),
    *("nonzero", "bincount", "unique", "masked_select"),
}
"""These wait for the GPU, since they return a value or a tensor whose shape depends on values."""
TAKES_ANY_DEVICE = {"_has_compatible_shallow_copy_type", "data", "view_as", "expand_as"}


def gpu_of(tensor):
    """The index of the tensor's GPU. None on the CPU."""
    return getattr(tensor.untyped_storage(), "gpu", None)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def placed(result, gpu, inputs=()):
    """Put the tensors in `result` on the GPU, but not those that share memory with an input."""
    old_storages = [tensor.untyped_storage() for tensor in inputs]
    for tensor in tensors_in(result):
        storage = tensor.untyped_storage()
        if not any(storage is old for old in old_storages):
            storage.gpu = gpu
    return result


def name_of(function):
    """The getter and the setter of a property have the property's name."""
    name = function.__name__
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def grouped(tensor_lists, with_indices=False):
    """An optimizer's tensors by device and type. torch's own function sees only the CPU."""
    groups = _group_tensors_by_device_and_dtype(tensor_lists, with_indices)
    return {(tensor_lists[0][0].device, dtype): group for (_, dtype), group in groups.items()}


class PretendGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.syncs = 0
        self.contexts = set()
        """The GPUs that were used."""
        self.uploads = []
        """The type and the length of each tensor that was copied to a GPU."""
        self.capability = (8, 0)
        self.free_bytes = 2**34
        self.name = "Pretend GPU"
        self._thread = threading.local()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = name_of(function)
        inputs = tensors_in([args, kwargs])
        if name in ("to", "cpu"):
            return self._move(*args, *(["cpu"] if name == "cpu" else []), **kwargs)
        if name == "pin_memory":
            self.contexts.add(self._current())
            return args[0].clone()
        if kwargs.get("device") is not None:
            gpu = self._index(kwargs["device"])
            self.syncs += gpu is not None and name in ("tensor", "as_tensor")
            return placed(function(*args, **kwargs | {"device": "cpu"}), gpu, inputs)

        gpus = [gpu for gpu in map(gpu_of, inputs) if gpu is not None]
        if not gpus:
            return function(*args, **kwargs)
        answers = {"device": torch.device("cuda", gpus[0]), "is_cuda": True, "is_cpu": False}
        if name in answers:
            return answers[name]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        self._check_devices(name, args, inputs)
        self.syncs += name in READS_VALUES
        return placed(function(*args, **kwargs), gpus[0], inputs)

    def _check_devices(self, name, args, inputs):
        """A CPU tensor without dimensions counts as a number."""
        devices = {gpu_of(each) for each in inputs if each.ndim or gpu_of(each) is not None}
        is_indexing = name in ("__getitem__", "__setitem__")
        if is_indexing and any(index.dtype == torch.bool for index in tensors_in(args[1])):
            self.syncs += 1
        if len(devices) == 1 or name in TAKES_ANY_DEVICE:
            return
        if name == "copy_" or (is_indexing and gpu_of(args[0]) is not None):
            self.syncs += 1
            return
        raise RuntimeError(f"{name}: expected all tensors to be on the same device")

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        source = gpu_of(tensor)
        target = source if device is None else self._index(device)
        if args and isinstance(args[0], Tensor):
            target = gpu_of(args[0])
        if source != target:
            self.syncs += not non_blocking
        if source is None and target is not None:
            self.uploads.append((tensor.dtype, len(tensor) if tensor.ndim else 0))
        moved = tensor.to(
            dtype=dtype or tensor.dtype,
            copy=copy or source != target,
            memory_format=memory_format or torch.preserve_format,
        )
        return placed(moved, target, [tensor])

    def _index(self, device):
        device = torch.device(device)
        if device.type != "cuda":
            return None
        index = self._current() if device.index is None else device.index
        self.contexts.add(index)
        return index

    def _current(self):
        return getattr(self._thread, "device", 0)

    def _set_device(self, device):
        self._thread.device = self._index(device)

    @contextmanager
    def _on_device(self, device):
        previous = self._current()
        self._set_device(device)
        try:
            yield
        finally:
            self._thread.device = previous

    def _stream(self, device=None):
        def synchronize():
            self.syncs += 1

        return SimpleNamespace(wait_stream=lambda _: None, synchronize=synchronize)

    def _properties(self, device):
        index = device if isinstance(device, int) else device.index
        return SimpleNamespace(name=self.name, uuid=f"pretend-{index}")

    def cuda_functions(self):
        """What takes the place of the functions of `torch.cuda`."""
        return {
            "is_available": lambda: True,
            "device_count": lambda: COUNT,
            "set_device": self._set_device,
            "device": self._on_device,
            "get_device_name": lambda *_: self.name,
            "get_device_capability": lambda *_: self.capability,
            "get_device_properties": self._properties,
            "mem_get_info": lambda *_: (self.free_bytes, self.free_bytes),
            "max_memory_allocated": lambda *_: 0,
            "is_current_stream_capturing": lambda: False,
            "default_generators": (torch.default_generator,) * COUNT,
            "Stream": self._stream,
            "current_stream": self._stream,
            "stream": lambda _: nullcontext(),
        }


@contextmanager
def pretend_gpus(monkeypatch):
    gpus = PretendGpus()
    for name, replacement in gpus.cuda_functions().items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    monkeypatch.setattr(Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(grouped))
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **more: autocast("cpu", *args, **more))
    run_thread = threading.Thread.run

    def run_with_gpus(thread):  # A mode belongs to one thread.
        with gpus:
            run_thread(thread)

    monkeypatch.setattr(threading.Thread, "run", run_with_gpus)
    with gpus:
        yield gpus
