"""Which cell a place that has nothing else to do should help with."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.execute.messages import Assignment, Stage, TrialProgress
from orchestrator.run.work import CellToRun

COLD_START_SECONDS = 20  # about what new replicas need before their first chunk


@dataclass
class Running:
    """A cell that has been handed out."""

    cell: CellToRun
    number: int
    progress: TrialProgress = field(default_factory=TrialProgress)
    opened: float | None = None
    """When its chunks were first seen to be open."""
    helpers: set[int] = field(default_factory=set)
    exhausted: bool = False
    """A helper has come back, so no chunk is left or helping does not work."""

    def hear(self, progress: TrialProgress) -> None:
        self.progress = progress
        self.opened = (self.opened or time.monotonic()) if progress.open_steps else None

    @property
    def is_past_unmasked(self) -> bool:
        """One that has resumed from beyond that phase will never save it."""
        return self.progress.stage == Stage.EVALUATING or any(
            p["phase"] != "unmasked" for p in self.progress.curve[-1:]
        )

    def has_room(self, warm: bool) -> bool:
        left = 1 - self.progress.share
        if self.opened is None or self.exhausted or left * self.cell.assignment.cell.chunks <= len(self.helpers) + 1:
            return False
        seconds_left = (
            (time.monotonic() - self.opened) * left / max(self.progress.share, 1 / self.cell.assignment.cell.chunks)
        )
        return warm or seconds_left / (len(self.helpers) + 1) > COLD_START_SECONDS

    def help(self, number: int) -> Assignment:
        self.helpers.add(number)
        own = self.cell.assignment
        return Assignment(own.cell, None, self.progress.open_steps, own.settings, number=number, helps=self.number)


def most_in_need(running: Iterable[Running], warm: bool) -> Running | None:
    """`warm` says that the place still has its replicas."""

    def passes_each(one: Running) -> float:
        return one.cell.evaluation_passes * (1 - one.progress.share) / (len(one.helpers) + 1)

    return max((one for one in running if one.has_room(warm)), key=passes_each, default=None)
