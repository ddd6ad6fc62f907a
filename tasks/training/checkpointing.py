"""Checkpoints by the clock, written while the training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import safetensors.torch
import torch


class Checkpointer:
    """Training waits only for the copy to the host. Leaving the context waits for the last write."""

    def __init__(self, write: Callable[[bytes], None], seconds: float) -> None:
        self._write, self._seconds = write, seconds
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self._wait()

    def due(self) -> bool:
        """Not while the last one is being written. If that has failed, its error is raised here."""
        if self._writing is not None and not self._writing.done():
            return False
        self._wait()
        return time.monotonic() - self._saved_at > self._seconds

    def save(self, snapshot: dict[str, torch.Tensor]) -> None:
        self._wait()
        self._writing = self._thread.submit(lambda: self._write(safetensors.torch.save(snapshot)))
        self._saved_at = time.monotonic()

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
