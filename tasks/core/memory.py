"""Living within a device's memory: what is left, batches that shrink to fit, and giving memory back."""

import gc
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from tasks.core.activity import mark_activity
from tasks.core.allotment import allotted_cpus, memory_limit

T = TypeVar("T")
# cuBLAS and cuDNN have words of their own; cuDNN finds no engine when no workspace fits.
_SIGNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "unable to find an engine")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)


class BatchSize:
    """How many items go through a model at once. It halves whenever memory runs out, and stays halved."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)

    def attempt(self, work: Callable[[int], T]) -> T:
        """`work(size)`, from its start again until it fits. A try that fails must leave no trace."""
        while True:
            mark_activity()
            try:
                return work(self.size)
            except RuntimeError as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
            self.size //= 2

    def over(self, count: int, work: Callable[[slice], T]) -> Iterator[T]:
        """`work` on each batch of `count` items, in order."""
        done = 0

        def next_batch(size: int) -> tuple[T, int]:
            return work(slice(done, done + size)), done + size

        while done < count:
            result, done = self.attempt(next_batch)
            yield result


def room_on_gpu(device: torch.device) -> int:
    """Bytes that this process can still take: what the card has left, within the process's share of it."""
    free, total = torch.cuda.mem_get_info(device)
    used, share = torch.cuda.memory_allocated(device), torch.cuda.get_per_process_memory_fraction(device)
    cached = torch.cuda.memory_reserved(device) - used
    return max(min(free + cached, int(share * total) - used), 0)


def share_of_host(device: torch.device) -> int:
    """The bytes of main memory that go with this process's threads. Apple's GPU draws on all of it.

    That is their share of the machine's memory, or of the container's or job's limit if that gives less.
    """
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = memory_limit() or machine
    if device.type != "cpu":
        return min(machine, limit)
    threads = torch.get_num_threads()
    return int(min(machine * threads / (os.cpu_count() or 1), limit * threads / allotted_cpus(), machine, limit))


def give_back(device: torch.device) -> None:
    """Free the models that nothing uses any more. Traced and compiled graphs hold theirs in reference cycles."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
