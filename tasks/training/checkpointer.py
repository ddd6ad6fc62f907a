"""Writes a training's checkpoints at regular intervals, in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import safetensors.torch
import torch


class Checkpointer:
    """A context that writes checkpoints on a background thread, so that training goes on meanwhile.

    `write` stores one checkpoint's bytes, and `seconds` is the time between checkpoints. Leaving the context waits for
    the last write.
    """

    def __init__(self, write: Callable[[bytes], None], seconds: float) -> None:
        self._write = write
        self._seconds = seconds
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
        """Return whether it is time for a checkpoint, which it never is while the previous one is being written.

        If the previous write has failed, its error is raised here.
        """
        if self._writing is not None and not self._writing.done():
            return False
        self._wait()
        return time.monotonic() - self._saved_at > self._seconds

    def save(self, snapshot: dict[str, torch.Tensor]) -> None:
        """Start writing a checkpoint, once the previous one is written. The tensors must not change afterwards."""
        self._wait()
        self._writing = self._thread.submit(lambda: self._write(safetensors.torch.save(snapshot)))
        self._saved_at = time.monotonic()

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
