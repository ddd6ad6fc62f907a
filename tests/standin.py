"""A stand-in accelerator with real values. Tensors live on the CPU; a mark on their storage says "on the card".

    with StandIn() as card:            # or StandIn("mps")
        model.to(card.device) ...
    card.waits                         # host synchronisations, by line and cause
    card.peak                          # the most bytes that were on the card at once

It raises where a card would: on mixed devices, on NumPy conversions, and beyond `capacity`. It does not see inside a
backward pass or compiled code, and it says nothing of a real card's speed, kernels or streams.
"""

import sys
import warnings
import weakref
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__repr__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "argwhere", "bincount"}
UNCHECKED = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "__set__"}
OURS = ("/tasks/", "/orchestrator/", "/benchmarks/")
HALVES = (torch.float16, torch.bfloat16)
PRODUCTS = ("mm", "addmm", "bmm", "mm.out", "addmm.out", "bmm.out", "convolution", "convolution_backward")
ATTENTIONS = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")


def tensors(value):
    """Yield the tensors in nested lists, tuples and dictionaries."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def place(tensor):
    """Return "card", "pinned" or None. The mark is on the storage, so views and parameters share it."""
    return None if tensor.is_mkldnn else getattr(tensor.untyped_storage(), "place", None)


def _in_float32(name):
    """Return a kernel that takes half-precision inputs, adds up in float32 and rounds once, as tensor cores do."""
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")

    def run(keys, *args, **kwargs):
        if (half := args[0].dtype) not in HALVES:
            return kernel.call_boxed(keys, *args, **kwargs)
        out = kwargs.pop("out", None)
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        result = kernel.call_boxed(keys, *args, **kwargs, **({} if out is None else {"out": out.float()}))
        if out is not None:
            return out.copy_(result)
        if name == ATTENTIONS[0]:  # its second result, the log-sum-exp, stays in float32
            return result[0].to(half), result[1]
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(half), result)

    return run


class StandIn(TorchFunctionMode):
    """A context in which PyTorch seems to have a CUDA or MPS device.

    Pass `tensor_cores` for large models in half precision, which most CPUs otherwise run up to a hundred times slower.
    """

    def __init__(self, kind="cuda", capacity=80 << 30, bfloat16=True, tensor_cores=False):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.capacity, self.bfloat16, self.tensor_cores = capacity, bfloat16, tensor_cores
        self.waits, self.share, self.used, self.peak, self.refusals, self.compiled_calls = Counter(), 1.0, 0, 0, 0, 0

    def __enter__(self):
        self._autocast, self._compile, self._patches = torch.autocast, torch.compile, ExitStack()
        for name, value in {
            "torch.autocast": self._autocast_here,
            "torch.compile": self._compile_here,
            "torch.accelerator.synchronize": lambda device=None: self._wait("synchronize"),
            "torch.cuda.set_device": lambda device: None,
            "torch.cuda.get_device_name": lambda device=None: "stand-in",
            "torch.cuda.is_bf16_supported": lambda including_emulation=True: self.bfloat16 or including_emulation,
            "torch.cuda.mem_get_info": lambda device=None: (self.capacity - self.used, self.capacity),
            "torch.cuda.memory_allocated": lambda device=None: self.used,
            "torch.cuda.memory_reserved": lambda device=None: self.used,
            "torch.cuda.utilization": lambda device=None: 87,
            "torch.mps.driver_allocated_memory": lambda: self.used,
            "torch.cuda.max_memory_allocated": lambda device=None: self.peak,
            "torch.cuda.reset_peak_memory_stats": lambda device=None: setattr(self, "peak", self.used),
            "torch.cuda.get_per_process_memory_fraction": lambda device=None: self.share,
            "torch.cuda.set_per_process_memory_fraction": lambda share, device=None: setattr(self, "share", share),
            "torch.cuda.get_rng_state": lambda device=None: torch.get_rng_state(),
            "torch.mps.get_rng_state": lambda device=None: torch.get_rng_state(),
            "torch.mps.empty_cache": lambda: None,
            "torch.backends.mps.is_built": lambda: self.device.type == "mps",
            "torch.backends.mps.is_macos_or_newer": lambda major, minor: self.bfloat16,
        }.items():
            self._patches.enter_context(mock.patch(name, value))
        if self.tensor_cores:
            library = self._patches.enter_context(torch.library._scoped_library("aten", "IMPL"))
            with warnings.catch_warnings(action="ignore"):
                for name in PRODUCTS + ATTENTIONS:
                    library.impl(name, _in_float32(name), "CPU", with_keyset=True)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _autocast_here(self, device_type, dtype=None, enabled=True, **options):
        assert self.bfloat16 or not (enabled and dtype == torch.bfloat16), "this card only emulates bfloat16"
        return self._autocast("cpu", dtype, enabled, **options)

    def _compile_here(self, module, **options):
        """Compile with the real compiler. The stand-in is hidden from it, so it builds code for the CPU."""
        compiled = self._compile(module, **options)
        forward = compiled.forward

        def off_the_card(views):
            assert place(views) == "card"
            self.compiled_calls += 1
            with torch.overrides._pop_mode_temporarily(), mock.patch("torch.autocast", self._autocast):
                return self._mark(forward(views))

        compiled.forward = off_the_card
        return compiled

    def _wait(self, cause):
        """Count one host synchronisation, under the line of the product that caused it."""
        frame = sys._getframe()
        while frame.f_back and not any(part in frame.f_code.co_filename for part in OURS):
            frame = frame.f_back
        self.waits[f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno} {cause}"] += 1

    def _free(self, size):
        self.used -= size

    def _mark(self, value):
        """Mark these tensors as being on the card, and count their memory against its capacity."""
        for tensor in tensors(value):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("MPS has no float64")
            if place(tensor) != "card":
                storage = tensor.untyped_storage()
                if self.used + storage.nbytes() > self.capacity * self.share:
                    self.refusals += 1
                    raise torch.OutOfMemoryError("CUDA out of memory (stand-in)")
                storage.place, self.used = "card", self.used + storage.nbytes()
                self.peak = max(self.peak, self.used)
                weakref.finalize(storage, self._free, storage.nbytes())
        return value

    def _move(self, tensor, to_card, non_blocking=False, **options):
        if to_card == (place(tensor) == "card"):
            moved = tensor.to(**options)
        else:
            if not (non_blocking and place(tensor) == "pinned"):
                self._wait("blocking upload" if to_card else "download")
            moved = tensor.to(**options | {"copy": True})
        return self._mark(moved) if to_card else moved

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_card = place(tensor) == "card" if device is None else device.type == self.device.type
        if args and isinstance(args[0], torch.Tensor):
            to_card = place(args[0]) == "card"
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format, "copy": copy}
        return self._move(tensor, to_card, non_blocking, **options)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        on_card = first is not None and place(first) == "card"
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if on_card and attribute == "device":
                return self.device
            if on_card and attribute in ("is_cpu", "is_cuda", "is_mps"):
                return attribute == f"is_{self.device.type}"
            return self._mark(func(*args)) if on_card else func(*args)
        if name in UNCHECKED or any(not issubclass(kind, torch.Tensor) for kind in types):  # fx proxies
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and on_card:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name == "pin_memory":
            assert not on_card, "only CPU tensors can be pinned"
            pinned = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype).copy_(first)
            pinned.untyped_storage().place = "pinned"
            return pinned
        if name in ("cpu", "cuda"):
            return self._move(first, name == "cuda")
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == self.device.type:
            made = func(*args, **kwargs | {"device": "cpu"})
            if name == "tensor":
                self._wait("blocking upload")
            return self._move(made, True) if name in ("as_tensor", "asarray") else self._mark(made)
        given = list(tensors((args, kwargs)))
        if not any(place(tensor) == "card" for tensor in given):
            return func(*args, **kwargs)
        hosts = [tensor for tensor in given if place(tensor) != "card" and tensor.ndim]
        if name == "copy_":
            if hosts:
                self._wait("copy_")
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and on_card:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            arrays = [i for i in index if isinstance(i, list | np.ndarray | torch.Tensor)]
            if hosts or any(not isinstance(i, torch.Tensor) or i.dtype == torch.bool for i in arrays):
                self._wait("host or boolean index")
            hosts = [t for t in tensors(args[2:]) if arrays and place(t) != "card" and t.ndim]
        elif any(isinstance(value, np.ndarray) and value.ndim for value in args):
            raise TypeError(f"{name}: a NumPy array with a tensor on {self.device}")
        if hosts:
            raise RuntimeError(f"{name}: expected all tensors on the same device, but found {self.device} and cpu")
        if name in READS | SIZED_BY_VALUES:
            self._wait(name)
        return self._mark(func(*args, **kwargs))
