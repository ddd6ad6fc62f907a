"""Decoding batches of images on worker threads or processes, in order and ahead of their use.

Processes leave Python's global interpreter lock free for the thread that launches GPU kernels. They are forked, so they
start at once and share the arrays that are already loaded. They write pixels into anonymous shared memory.

PyTorch's DataLoader is not used because it passes batches through /dev/shm, which holds only 64 MB in a container. That
is three batches of 128 images.
"""

import ctypes
import gc
import itertools
import math
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from tasks.core.errors import InputError

T = TypeVar("T")
MAX_PROCESSES = 16
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG
_inherited: Callable[..., Any]  # in a worker process: the function to run, which it inherits by forking


@dataclass(frozen=True)
class Workers:
    """How many workers decode images, and whether they are processes or threads."""

    count: int = 1
    processes: bool = False

    @classmethod
    def for_device(cls, device: torch.device, cpus: int) -> "Workers":
        """Choose the decoding workers for a model that runs on `device` and has this many CPUs.

        A model that runs on one or two CPUs leaves none for decoding, so it gets one thread. Processes are used only on
        Linux, where forking is safe.
        """
        if device.type == "cpu" and cpus <= 2:
            return cls()
        return cls(min(cpus, MAX_PROCESSES), processes=sys.platform == "linux")

    def __str__(self) -> str:
        singular, plural = ("process", "processes") if self.processes else ("thread", "threads")
        return f"{self.count} {singular if self.count == 1 else plural}"


def _start_process(work: Callable[..., Any], parent: int) -> None:
    """Set up a forked decoding process, so that it ignores signals sent to the whole job but dies with its parent."""
    global _inherited
    _inherited = work
    gc.freeze()  # collecting the parent's garbage could free its GPU tensors, which a forked process must not touch
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_end_when_terminated_by, args=(parent,), daemon=True).start()
    # This process holds copies of its parent's sockets. If it lived on, nobody would notice that the parent had died.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _end_when_terminated_by(parent: int) -> None:
    """Wait for a SIGTERM from the parent process, and then exit this decoding process.

    A SIGTERM from elsewhere, such as one to the whole job, is ignored. That keeps images coming, so that the training
    can finish its current optimiser step and save a checkpoint.
    """
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(1)


def _run_inherited(*args: Any) -> Any:
    return _inherited(*args)


def prefetch(
    fill: Callable[[np.ndarray, np.ndarray], T],
    batches: Iterable[np.ndarray],
    shape: tuple[int, ...],
    workers: Workers,
    ahead: int,
) -> Iterator[tuple[np.ndarray, np.ndarray, list[T]]]:
    """Fill batches of pixels in background threads or processes, and yield the batches in order.

    `batches` gives each batch's image indices. A batch is split into pieces among the workers, each of which calls
    `fill(indices, pixels)` to write its piece into a shared uint8 buffer. `shape` is that buffer's shape for the
    largest batch, and the workers run at most `ahead` batches in advance.

    Each item yielded is a batch's indices, its pixels, and a list of what `fill` returned for each piece. The buffer is
    reused, so the pixels are valid only until the next batch is taken.
    """
    memory = mmap.mmap(-1, max((ahead + 1) * math.prod(shape), 1))
    slots: np.ndarray = np.ndarray((ahead + 1, *shape), np.uint8, memory)

    def fill_piece(slot: int, start: int, indices: np.ndarray) -> T:
        return fill(indices, slots[slot, start : start + len(indices)])

    pool: Executor
    if workers.processes:
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers.count, fork, _start_process, (fill_piece, os.getpid()))
    else:
        pool = ThreadPoolExecutor(workers.count)
    pending: deque[tuple[int, np.ndarray, list[Future[T]]]] = deque()

    def start(slot: int, indices: np.ndarray) -> None:
        size = max(math.ceil(len(indices) / workers.count), 1)
        work = _run_inherited if workers.processes else fill_piece
        pieces = [pool.submit(work, slot, at, indices[at : at + size]) for at in range(0, max(len(indices), 1), size)]
        pending.append((slot, indices, pieces))

    def oldest() -> tuple[np.ndarray, np.ndarray, list[T]]:
        slot, indices, pieces = pending.popleft()
        return indices, slots[slot, : len(indices)], [piece.result() for piece in pieces]

    try:
        for slot, indices in zip(itertools.cycle(range(ahead + 1)), batches):
            start(slot, indices)
            if len(pending) > ahead:
                yield oldest()
        while pending:
            yield oldest()
    except BrokenProcessPool as error:
        raise InputError(
            "a process that decodes images was killed, by a lack of memory or by an image that crashes its decoder. "
            "Run the command again to resume; a lower resources.cpus_per_replica means fewer such processes."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
