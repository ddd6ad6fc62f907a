"""One lock per device, so that threads that share a model each get the answer that they would get alone."""

import itertools
import threading

import torch
from torch import nn

_LOCKS: dict[str, "threading.RLock"] = {}


def device_of(model: nn.Module) -> torch.device:
    """Return the device that holds a model's tensors. A model without tensors counts as being on the CPU."""
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def device_lock(device: torch.device) -> "threading.RLock":
    """Return the lock that a thread must hold while it runs a model on this device.

    A lock per model would not be enough. Scoring switches modules to evaluation mode and adds hooks to them, and two
    models may share modules. Little speed is lost, because one call already keeps a device busy.
    """
    return _LOCKS.setdefault(str(device), threading.RLock())
