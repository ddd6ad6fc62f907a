"""Shares out an evaluation's chunks. Chunks take unequal times, so each replica takes the next as it comes free."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol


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


class TakenChunk(NamedTuple):
    """A chunk of images that a replica has reserved."""

    number: int
    """Its position among the chunks of its own dataset."""
    share: float
    """The share of all the cell's chunks that are done once it is."""


class ChunkNumbers:
    """Divides the rising numbers of a cell's `total` chunks among the datasets that it is evaluated on, in turn."""

    def __init__(self, next_number: Callable[[], int], total: int) -> None:
        self._next_number = next_number
        self._total = total
        self._start = 0
        self._held: int | None = None
        """A number that has been taken, and that belongs to a later dataset."""

    def next_run(self, count: int) -> Iterator[TakenChunk]:
        """Return an iterator that takes chunks of the next dataset, which has `count` of them."""
        start = self._start
        self._start += count
        return self._between(start, start + count)

    def _between(self, start: int, stop: int) -> Iterator[TakenChunk]:
        while True:
            number = self._next_number() if self._held is None else self._held
            self._held = number if number >= stop else None
            if number >= stop:
                return
            if number >= start:
                yield TakenChunk(number - start, (number + 1) / self._total)
