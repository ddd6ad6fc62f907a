"""Locks that let threads share a model, so that each caller gets the answer that it would get alone."""

import itertools
import threading

import torch
from torch import nn

_LOCKS: dict[str, "threading.RLock"] = {}


def device_of(model: nn.Module) -> torch.device:
    """Where the model's tensors are. A model without any counts as being on the CPU."""
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def device_lock(device: torch.device) -> "threading.RLock":
    """The lock that a thread holds while it scores views on this device.

    A lock for each model would not do. Scoring switches modules to evaluation mode and adds hooks to them, and two
    models may share modules. Little is lost, because one call already keeps a device busy.
    """
    return _LOCKS.setdefault(str(device), threading.RLock())
