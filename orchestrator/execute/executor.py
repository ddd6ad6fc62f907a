"""The interface between a run, which has work to hand out, and whatever runs that work: Ray, or this very process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from orchestrator.execute.messages import Assignment, TrialProgress
from orchestrator.plan.packed_plan import MakePlan, PackedPlan
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import Resources


@dataclass(frozen=True)
class Demand:
    """The amount of work in a run (cells, batch size, chunks of images), which decides the replicas per trial."""

    cells: int
    batch: int | None = None
    """The smallest batch size among the trainings to run, or None if there are no trainings."""
    chunks: int | None = None
    """The most chunks that any cell's evaluation has. More replicas than that would have nothing to do."""


class WorkSource(Protocol):
    """Hands out the work for each trial (an `Assignment`, known by its number), and is told how each trial goes."""

    def take(self, slot_is_free: bool) -> Assignment | None:
        """Hand out the work for the next trial, or return None if there is nothing to start now.

        `slot_is_free` says whether the machine or cluster has room to start a trial at once.
        """

    def is_over(self) -> bool:
        """Return whether every cell has ended, so that the executor can stop."""

    def report(self, number: int, progress: TrialProgress) -> bool:
        """Take in a trial's progress, and return whether the trial should continue."""

    def restarted(self, number: int) -> None:
        """Note that a trial lost a process, and is starting again from what the store holds."""

    def finished(self, number: int, error: str | None) -> None:
        """Note that a trial has ended. `error` says why, if it was abandoned because its processes kept dying."""


class Executor(Protocol):
    """Runs a sweep's trials. `RayExecutor` runs many at once on Ray, and `InProcessExecutor` one at a time here."""

    def warm_up(self, resources: Resources) -> None:
        """Start worker processes while the sweep is still being planned, so that the first trial begins sooner.

        An executor may do nothing here, and a run may skip this call.
        """

    def remote_planner(self, document: Document) -> MakePlan:
        """Return a planner that works on another machine, for a sweep whose data or weights are not on this one."""

    def prepare(self, plan: PackedPlan, demand: Demand, probe: str) -> None:
        """Decide each trial's replicas, CPUs and GPUs, and check that the trials can run.

        `probe` names a file that the main process has just written to the store. A worker that can read it is using the
        same store.
        """

    def run(self, source: WorkSource, should_stop: Callable[[], bool]) -> None:
        """Run the work that `source` hands out until it has no more, or until `should_stop` returns True."""

    def close(self) -> None:
        """End every process that the executor has started."""


ExecutorFactory = Callable[[Store], Executor]
"""Makes the executor of a run that uses this store."""
