"""The events that the trial queue announces. The progress display, the results file and MLflow each listen to them."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.execute.messages import Assignment, TrialProgress
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.store.states import CellState


@dataclass(frozen=True)
class PlanChanged:
    """The event that the trial queue has a new plan: at the start of a run, or after a tuning decision."""

    plan: PackedPlan
    states: list[CellState]
    """What the store held for each cell when the plan was made."""
    waiting: list[Assignment]


@dataclass(frozen=True)
class TrialReported:
    """A running trial has reported its progress, as it does about once per second."""

    assignment: Assignment
    progress: TrialProgress
    helpers: int
    """The number of other trials that are sharing its evaluation."""


@dataclass(frozen=True)
class TrialRestarted:
    """A trial is starting again, because one of its processes or nodes died or stopped answering."""

    assignment: Assignment


@dataclass(frozen=True)
class CellFinished:
    """The trial that ran a cell has ended, with or without success.

    A tuning candidate that ends early gets `CandidateStopped` instead.
    """

    assignment: Assignment
    error: str | None
    """Why the trial was abandoned, if its processes kept dying. The trial itself could not record that."""


@dataclass(frozen=True)
class CandidateStopped:
    """A tuning candidate has ended early, because it lagged behind its rivals or its loss diverged."""

    assignment: Assignment
    epoch: int | None
    """The rung at which it was stopped, or None if it diverged."""


Event = PlanChanged | TrialReported | TrialRestarted | CellFinished | CandidateStopped
Listener = Callable[[Event], None]
