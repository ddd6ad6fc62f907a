"""Which device runs a model, and in what arithmetic."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch


def best_device(replicas: int = 1) -> torch.device:
    """CUDA when present; Apple's MPS for a lone replica, since it has no collectives; else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if replicas == 1 and torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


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


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch off TF32, which CUDA convolutions use by default and which keeps only 10 bits of mantissa."""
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
    dtype = torch.bfloat16 if gradients or device.type == "cpu" else torch.float16
    return torch.autocast(device.type, dtype=dtype, enabled=enabled)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "can't allocate memory" in text
