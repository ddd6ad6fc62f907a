"""Communication within a team, which is the set of model replicas that share one training."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tasks.core.devices import upload
from tasks.core.errors import TeamBroken, one_line

# Replicas wait in a collective while one of them downloads a data set. NCCL's own limit is ten minutes.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
BUCKET_VALUES = 25 << 18  # gradients travel in buckets of 25 MB


@contextmanager
def collective() -> Iterator[None]:
    """Turn any error from torch.distributed inside the context into `TeamBroken`, the error for a lost replica."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise TeamBroken(one_line(error)) from error


@dataclass(frozen=True)
class Team:
    """The replicas that train one model together, as seen from one of them, with the means to sum tensors over all.

    The replicas communicate through torch.distributed's default group. `Team()` is a team of one, which needs none.
    """

    rank: int = 0
    """This replica's number, from 0."""
    size: int = 1
    through_host: bool = False
    """Whether tensors are copied to the CPU to be summed, as they must be if replicas share a GPU and so lack NCCL."""

    @classmethod
    def form(cls, meeting: dist.Store, rank: int, size: int, device: torch.device, own_gpus: bool) -> "Team":
        """Connect this replica to the others that train the same model, through the torch.distributed store `meeting`.

        A test sum runs at once, so that a broken network shows before any work is done. NCCL is used only if every
        replica has a GPU to itself (`own_gpus`).
        """
        nccl = device.type == "cuda" and own_gpus
        options: dict[str, Any] = {"backend": "nccl", "device_id": device} if nccl else {"backend": "gloo"}
        team = cls(rank, size, through_host=device.type != "cpu" and not nccl)
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # or NCCL allocates later, when the GPU may be full
        with collective():
            dist.init_process_group(store=meeting, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT, **options)
            test_sizes = (1, BUCKET_VALUES) if nccl else (1,)  # NCCL sends large and small tensors by different routes
            for values in test_sizes:
                if not (team.sum(torch.ones(values, device=device)) == size).all():
                    raise TeamBroken(f"a sum of ones over {size} replicas came out wrong")
        return team

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Start summing a tensor over all the replicas, in place, and return a function that waits for the result."""
        if self.size == 1:
            return lambda: None
        carried = tensor.cpu() if self.through_host else tensor
        with collective():
            work = dist.all_reduce(carried, async_op=True)

        def wait() -> None:
            with collective():
                work.wait()
            if carried is not tensor:
                tensor.copy_(carried)

        return wait

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all the replicas, in place, and return it."""
        self.start_sum(tensor)()
        return tensor

    def gather(self, values: np.ndarray, device: torch.device) -> np.ndarray:
        """Return every replica's integer array, stacked in order of rank. All the arrays must have one shape."""
        slots = np.zeros((self.size, *values.shape), np.int64)
        slots[self.rank] = values
        if self.size == 1:
            return slots
        return self.sum(upload(slots, device)).cpu().numpy()
