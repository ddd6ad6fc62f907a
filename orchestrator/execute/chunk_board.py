"""Shares out an evaluation's chunks. Chunks take unequal times, so each replica takes the next as it comes free."""

import itertools
from collections.abc import Iterator
from typing import Protocol


class ChunkBoard(Protocol):
    """A shared record of which chunks of evaluation images are taken, so that no two replicas evaluate the same one.

    Two numbers identify a chunk: that of its `Assignment` (one trial's work), and its position among the chunks.
    """

    @property
    def contested(self) -> bool:
        """Whether more than one replica may ever compete for the chunks of images."""

    @property
    def name(self) -> str:
        """An id that is unique to this run, which keeps its keys and locks apart from those of other runs."""

    def take(self, assignment: int, chunk: int) -> bool:
        """Try to reserve a chunk of images for the caller to evaluate. Only the first to ask for it gets True."""

    def is_taken(self, assignment: int, chunk: int) -> bool:
        """Return whether some replica has reserved this chunk of images for evaluation."""


class LocalBoard:
    """An in-memory record of which chunks of evaluation images are taken, for replicas that share one process."""

    def __init__(self, contested: bool = False) -> None:
        self.contested = contested
        self.name = str(id(self))
        self._takers: dict[tuple[int, int], object] = {}

    def take(self, assignment: int, chunk: int) -> bool:
        taker = object()
        return self._takers.setdefault((assignment, chunk), taker) is taker

    def is_taken(self, assignment: int, chunk: int) -> bool:
        return (assignment, chunk) in self._takers


def chunks_taken(board: ChunkBoard, assignment: int, count: int) -> Iterator[int]:
    """Reserve the next free chunk of images on each iteration, and yield its number.

    Once all `count` chunks are taken, yield `count` for ever.
    """
    for chunk in range(count):
        if board.take(assignment, chunk):
            yield chunk
    yield from itertools.repeat(count)
