"""Staying within a device's memory: measuring what is free, shrinking batches to fit, and releasing unused memory."""

import gc
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from tasks.core.activity import mark_activity
from tasks.core.resource_limits import allotted_cpus, memory_limit

T = TypeVar("T")
# cuBLAS and cuDNN report a lack of memory in their own words. cuDNN "finds no engine" when no workspace fits.
_OUT_OF_MEMORY_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "unable to find an engine",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error from PyTorch, cuBLAS or cuDNN means that memory ran out."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)


class BatchSize:
    """A batch size that halves whenever memory runs out, and keeps the smaller size for later calls."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)

    def attempt(self, work: Callable[[int], T]) -> T:
        """Return `work(size)`, calling it again with half the batch size each time that memory runs out.

        `work` must have no side effects when it fails, because it is restarted from the beginning.
        """
        while True:
            mark_activity()
            try:
                return work(self.size)
            except RuntimeError as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
            self.size //= 2

    def over(self, count: int, work: Callable[[slice], T]) -> Iterator[T]:
        """Split `count` items into batches that fit in memory, and yield `work(slice)` for each batch in order."""
        done = 0

        def next_batch(size: int) -> tuple[T, int]:
            return work(slice(done, done + size)), done + size

        while done < count:
            result, done = self.attempt(next_batch)
            yield result


def free_gpu_bytes(device: torch.device) -> int:
    """Return how many more bytes this process can allocate on a CUDA device, within its share of the card."""
    free, total = torch.cuda.mem_get_info(device)
    used = torch.cuda.memory_allocated(device)
    share = torch.cuda.get_per_process_memory_fraction(device)
    cached = torch.cuda.memory_reserved(device) - used
    return max(min(free + cached, int(share * total) - used), 0)


def host_memory_share(device: torch.device) -> int:
    """Return how many bytes of main memory this process may count on.

    On a CPU, the process gets the same share of the memory as its threads are of the CPUs. A process with a GPU may
    count on all of it, since Apple's GPU draws on main memory. A container's or job's limit applies where it gives
    less.
    """
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = memory_limit() or machine
    if device.type != "cpu":
        return min(machine, limit)
    threads = torch.get_num_threads()
    share_of_machine = machine * threads / (os.cpu_count() or 1)
    share_of_limit = limit * threads / allotted_cpus()
    return int(min(share_of_machine, share_of_limit, machine, limit))


def free_unused_memory(device: torch.device) -> None:
    """Free the memory of models that are no longer used, and empty the GPU's cache.

    This runs the garbage collector, because traced and compiled graphs hold their models in reference cycles.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
