"""Shares out an evaluation's chunks. Chunks take unequal times, so each replica takes the next as it comes free."""

import itertools
from collections.abc import Iterator
from typing import Protocol


class ChunkBoard(Protocol):
    """A run's shared record of which chunks of each assignment's evaluation have been taken by a replica."""

    @property
    def contested(self) -> bool:
        """Whether more than one replica may ever take chunks from the board."""

    @property
    def name(self) -> str:
        """A name that no other run's board has."""

    def take(self, assignment: int, chunk: int) -> bool:
        """Try to take a chunk. Only the first caller to ask for it gets True."""

    def is_taken(self, assignment: int, chunk: int) -> bool:
        """Return whether some replica has taken the chunk."""


class LocalBoard:
    """A chunk board in memory, for replicas that all live in one process."""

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
    """Take a free chunk at each step and yield its number. Once all `count` are taken, yield `count` for ever."""
    for chunk in range(count):
        if board.take(assignment, chunk):
            yield chunk
    yield from itertools.repeat(count)
