"""Who takes which chunk. Early exits make chunks unequal, so every replica takes the next as it comes free."""

import itertools
from collections.abc import Iterator
from typing import Protocol


class Board(Protocol):
    """A run's record of the chunks that have been taken, by the number of their assignment."""

    @property
    def contested(self) -> bool:
        """Whether more than one replica can ever take from it."""

    @property
    def name(self) -> str: ...

    def take(self, assignment: int, chunk: int) -> bool:
        """True for the first to ask."""

    def is_taken(self, assignment: int, chunk: int) -> bool: ...


class LocalBoard:
    """For the threads of one process."""

    def __init__(self, contested: bool = False) -> None:
        self.contested, self.name = contested, str(id(self))
        self._takers: dict[tuple[int, int], object] = {}

    def take(self, assignment: int, chunk: int) -> bool:
        return self._takers.setdefault((assignment, chunk), taker := object()) is taker

    def is_taken(self, assignment: int, chunk: int) -> bool:
        return (assignment, chunk) in self._takers


def chunks_taken(board: Board, assignment: int, count: int) -> Iterator[int]:
    """Takes one each time that it is advanced, and gives `count` once there are none left."""
    return itertools.chain((chunk for chunk in range(count) if board.take(assignment, chunk)), itertools.repeat(count))
