"""The values that pass between a run's launcher, its trials and their replicas. None of them needs PyTorch."""

import traceback
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, TypeVar

from orchestrator.console.redaction import redact
from orchestrator.plan.packed_plan import PackedCell
from orchestrator.store.sweep_map import CellRecord
from orchestrator.tuning.study import RungReport
from tasks.core.errors import Diverged, MasksweepError
from tasks.core.registry import UserCode
from tasks.core.values import Curve

T = TypeVar("T")


# From the launcher to a trial.


@dataclass(frozen=True)
class Assignment:
    """The work that one trial is given: a cell's training and evaluations, or part of another trial's evaluations."""

    cell: PackedCell
    steps: list[str]
    """The ids of the steps that the trial answers for. It skips those that the store already has."""
    missing: list[str]
    """The ids of the cell's steps that the store lacked when the plan was made."""
    inherits_unmasked: bool = False
    """Whether another cell trains, or has trained, the unmasked phase that this one continues from."""
    number: int = 0
    """Identifies the assignment within its run."""
    helps: int | None = None
    """For a helper, which only takes chunks of an evaluation: the number of the assignment that owns the steps."""

    @property
    def record(self) -> CellRecord:
        """The stored description of the cell, with its label and the ids of its training and evaluations."""
        return self.cell.record

    @property
    def trains(self) -> bool:
        """Whether the cell has a training that is still to be run."""
        return self.record.training in self.missing

    @property
    def unmasked(self) -> str | None:
        """The id under which the training's first phase, without masks, is stored for other cells to reuse.

        It is None if the cell has no training left to run, or if its training has no such phase.
        """
        return self.record.unmasked if self.trains else None

    @property
    def training_passes(self) -> float:
        """The forward passes of the whole training, or 0 if there is none to run."""
        return sum(self.cell.passes[step] for step in self.missing if step == self.record.training)

    @property
    def inherited_passes(self) -> float:
        """The forward passes that this trial skips by reusing another cell's first epochs, which use no masks."""
        return self.cell.passes[self.unmasked] if self.inherits_unmasked and self.unmasked else 0

    @property
    def evaluation_passes(self) -> float:
        """The forward passes expected of the unfinished evaluations: half their maximum, as many stop early."""
        return sum(self.cell.passes[step] for step in self.missing if step != self.record.training) / 2

    @property
    def passes(self) -> float:
        """The forward passes that the trial's training and evaluations are expected to take in all."""
        return self.training_passes - self.inherited_passes + self.evaluation_passes


# From a trial to its replicas.


@dataclass(frozen=True)
class ReplicaSettings:
    """The settings that every replica of a run shares: its store, its resources and the user's code."""

    store: str
    cpus: int = 1
    gpus: float = 0
    accelerate: bool = True
    """False keeps a replica on the CPU even on a Mac."""
    scratch: str | None = None
    """A folder that all replicas can see, if they are known to be on one machine."""
    code: UserCode = field(default_factory=UserCode)
    checkpoint_seconds: float = 300
    store_wait_seconds: float = 600


@dataclass(frozen=True)
class ReplicaLocation:
    """The node, network address and GPU of a replica.

    If a trial's replicas connect over TCP, `port` is where the first of them listens. Otherwise it is 0.
    """

    node: str
    address: str
    port: int
    gpu: str | None


# From a replica to its trial.


@dataclass(frozen=True)
class Done(Generic[T]):
    """A replica's reply that it has carried out a request, with the result."""

    value: T


@dataclass(frozen=True)
class Failure:
    """A replica's reply that a request raised an error, which trying again would only repeat."""

    cause: str
    files: dict[str, bytes] = field(default_factory=dict)
    """Evidence to save beside the cause, such as a traceback."""
    diverged: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Build a `Failure` from an exception, removing any credentials from its text.

        If the exception is not one of masksweep's own, its traceback is attached as the file traceback.txt.
        """
        if isinstance(error, MasksweepError):
            return cls(redact(error), getattr(error, "files", {}), isinstance(error, Diverged))
        headline = redact(f"{type(error).__name__}: {error}").splitlines()[0][:500]
        trace = redact("".join(traceback.format_exception(error)))
        return cls(headline, {"traceback.txt": trace.encode()})


@dataclass(frozen=True)
class Saved:
    """A replica's reply that it was asked to stop in the middle of a request, and has saved what it could."""


@dataclass(frozen=True)
class TeamLost:
    """A replica's reply that it has lost contact with those it trains with. `cause` is NCCL's or gloo's message."""

    cause: str


Answer = Done[T] | Failure | Saved | TeamLost
Failures = dict[str, Failure]
"""The failure of each step that failed, by step id."""


class StopRequested(Exception):
    """Raised inside a replica, once its work is saved, to abandon a request because the run is stopping."""


@dataclass(frozen=True)
class Heartbeat:
    """A replica's report on how its work is going, which its trial asks for about once per second."""

    share: float
    """How much of the training, or of the evaluations, is done, from 0 to 1."""
    curve: Curve
    notes: list[str]
    idle_seconds: float
    """The time since the replica last finished a batch."""
    where: str | None
    """The line of code that the replica is running, or None if it has no request."""
    outage: str | None = None
    """Why the replica is waiting for the store, if it is."""


# From a trial to the launcher.


class Stage(StrEnum):
    """What a trial is doing at the moment."""

    WAITING = "waiting"
    STARTING = "starting"
    TRAINING = "training"
    EVALUATING = "evaluating"
    STOPPED = "stopped"


@dataclass
class TrialProgress:
    """The progress report that a trial sends to the main masksweep process about once per second."""

    # For the user.
    stage: Stage = Stage.STARTING
    waiting_for: str = ""
    """The other run that holds one of this trial's steps, while the stage is WAITING."""
    share: float = 0.0
    """How much of the current stage is done, from 0 to 1."""
    curve: Curve = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The cause of each failure, by step id."""
    devices: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stall: str | None = None
    """Where the replicas are stuck, if they have made no progress for a long time."""
    outage: str | None = None
    """Why a replica is waiting for the store, if one is."""
    unsaved: bool = False
    """Whether the trial was stopped before its replicas could save their work."""

    # For the launcher's decisions.
    open_steps: list[str] = field(default_factory=list)
    """The evaluations whose chunks are being taken, which other trials may help with."""
    rung: RungReport | None = None
    """Set in one report, when a tuning candidate reaches a rung. Asking for the next report lets it continue."""
    diverged: str | None = None
    """The error of a tuning candidate whose loss diverged. For a study that is a result, and not a failure."""

    @property
    def working(self) -> bool:
        """Whether the trial is training or evaluating, and so has work that could be lost."""
        return self.stage in (Stage.TRAINING, Stage.EVALUATING)
