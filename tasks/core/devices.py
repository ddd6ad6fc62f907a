"""Which device runs a model, and in what arithmetic."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tasks.core.errors import InputError, one_line


class UnusableGpu(InputError):
    """A GPU that is there, but on which PyTorch cannot run."""


def best_device(replicas: int = 1) -> torch.device:
    """For a process that was not handed a GPU: CUDA when present, Apple's MPS for a lone replica, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if replicas == 1 and torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


def take_gpu(index: int = 0, share: float = 1.0) -> torch.device:
    """The GPU that this process was handed, held to a share of its memory. It has run a kernel; never the CPU."""
    device = torch.device("mps") if torch.backends.mps.is_built() else torch.device("cuda", index)
    with warnings.catch_warnings(record=True, action="always") as heard:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                if share < 1:
                    torch.cuda.set_per_process_memory_fraction(share, device)
            ones = torch.ones(1, 1, 4, 4, device=device)
            (F.conv2d(ones, ones) @ ones[..., :1, :]).sum().item()  # an unsupported card fails only here
        except Exception as error:  # a build without CUDA raises AssertionError
            reasons = dict.fromkeys(
                one_line(reason) for reason in (error, *(warning.message for warning in heard or ()))
            )
            raise UnusableGpu(
                f"PyTorch {torch.__version__} cannot use the GPU that this replica was given: {' '.join(reasons)} "
                "(Install a driver and a PyTorch build that suit the card, or set resources.gpus_per_replica=0 to "
                "run on CPUs.)"
            ) from error
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def upload(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device; to a CUDA device through pinned memory, so that the host need not wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


class _Float32Users:
    """The switches belong to the whole process, so the first thread to come sets them and the last restores them."""

    lock, count, restore = threading.Lock(), 0, ExitStack()


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch off TF32, which CUDA convolutions use by default and which keeps only 10 bits of mantissa."""
    with _Float32Users.lock:
        if not _Float32Users.count:
            _Float32Users.restore.enter_context(_without_tf32())
        _Float32Users.count += 1
    try:
        yield
    finally:
        with _Float32Users.lock:
            _Float32Users.count -= 1
            if not _Float32Users.count:
                _Float32Users.restore.close()


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    ]
    before = [switch.fp32_precision for switch in switches]
    try:
        older = backends.cudnn.allow_tf32
    except RuntimeError:  # the older switch cannot be read while the newer ones disagree with it
        older = True
    backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = older
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


def half_precision(device: torch.device, enabled: bool = True, gradients: bool = False) -> AbstractContextManager[Any]:
    """Autocast. Gradients get bfloat16, which needs no loss scaling; scoring on a GPU gets the finer float16."""
    dtype = torch.bfloat16 if (gradients and enabled) or device.type == "cpu" else torch.float16
    return torch.autocast(device.type, dtype=dtype, enabled=enabled)


def has_bfloat16(device: torch.device) -> bool:
    """Cards before Ampere (T4, V100, RTX 20) only emulate it: slower than float32, and without fused attention."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)
