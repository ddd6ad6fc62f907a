"""Choosing the device (CPU or GPU) that runs a model, and the floating-point precision that it uses."""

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
    """The error for a GPU that is present but that PyTorch cannot run on, for example because of an old driver."""


def best_device(replicas: int = 1) -> torch.device:
    """Choose a device for a process that was not assigned a GPU.

    The choice is CUDA if it is available, then Apple's MPS if there is only one replica of the model, then the CPU.
    """
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if replicas == 1 and torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


def take_gpu(index: int = 0, share: float = 1.0) -> torch.device:
    """Select the GPU that this process was assigned, limit the process to `share` of its memory, and test it.

    Raises `UnusableGpu` if a small computation fails there. There is no fallback to the CPU.
    """
    device = torch.device("mps") if torch.backends.mps.is_built() else torch.device("cuda", index)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                if share < 1:
                    torch.cuda.set_per_process_memory_fraction(share, device)
            ones = torch.ones(1, 1, 4, 4, device=device)
            (F.conv2d(ones, ones) @ ones[..., :1, :]).sum().item()  # an unsupported card fails only here
        except Exception as error:  # a build without CUDA raises AssertionError
            messages = [error, *(warning.message for warning in caught or ())]
            reasons = dict.fromkeys(map(one_line, messages))
            raise UnusableGpu(
                f"PyTorch {torch.__version__} cannot use the GPU that this replica was given: {' '.join(reasons)} "
                "(Install a driver and a PyTorch build that suit the card, or set resources.gpus_per_replica=0 to "
                "run on CPUs.)"
            ) from error
    return device


def device_name(device: torch.device) -> str:
    """Return the model name of a CUDA card, or the type of any other device ("cpu" or "mps")."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def upload(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy an array to a device. A copy to a CUDA device goes through pinned memory, so that the CPU need not wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    """Wait until a GPU has finished all its queued work. On the CPU, do nothing."""
    if device.type != "cpu":
        torch.accelerator.synchronize()


class _Float32Users:
    """The state that `true_float32` shares among threads: how many are inside it, and how to undo its changes.

    PyTorch's precision settings belong to the whole process, so the first thread to enter changes them and the last to
    leave restores them.
    """

    lock = threading.Lock()
    count = 0
    restore = ExitStack()


@contextmanager
def true_float32() -> Iterator[None]:
    """Compute in full float32 precision inside the block, by switching off TF32.

    CUDA convolutions use TF32 by default, which keeps only 10 bits of mantissa. Several threads may be inside at once.
    """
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
    """Set all of PyTorch's float32 precision switches to full precision inside the block, and then restore them."""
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
        allowed_tf32 = backends.cudnn.allow_tf32
    except RuntimeError:  # this legacy switch cannot be read while the newer switches disagree with it
        allowed_tf32 = True
    backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = allowed_tf32
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


def half_precision(device: torch.device, enabled: bool = True, gradients: bool = False) -> AbstractContextManager[Any]:
    """Return an autocast context that runs a model in 16-bit floating point, if `enabled`.

    Work with gradients, and all work on a CPU, uses bfloat16, which needs no loss scaling. Inference on a GPU uses
    float16, which is more precise.
    """
    dtype = torch.bfloat16 if (gradients and enabled) or device.type == "cpu" else torch.float16
    return torch.autocast(device.type, dtype=dtype, enabled=enabled)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device is fit for bfloat16 arithmetic.

    NVIDIA cards before Ampere (T4, V100, RTX 20) are not. They only emulate it, which is slower than float32 and has no
    fused attention.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)
