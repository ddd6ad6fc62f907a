"""What a launcher, its trials and their replicas tell each other. None of it needs PyTorch."""

import traceback
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, Protocol, TypeVar

from orchestrator.console.redaction import redact
from orchestrator.plan.packed import PackedCell
from tasks.core.errors import Diverged, MasksweepError
from tasks.core.registry import UserCode
from tasks.core.values import Columns, Curve, Merit

T = TypeVar("T")


@dataclass(frozen=True)
class Assignment:
    """The steps of one cell that one trial is to see done."""

    cell: PackedCell
    training: str | None
    steps: list[str]
    settings: Columns = field(default_factory=dict)
    """The cell's names and recipe, for Tune."""
    rungs: list[int] | None = None
    """For a search's candidate: the masked epochs after which it waits to hear whether it goes on."""
    number: int = 0
    """Tells it from the run's others."""
    helps: int | None = None
    """The number of the assignment that has these steps, if this one only takes chunks off its hands."""


@dataclass(frozen=True)
class ReplicaSettings:
    """What all of a run's replicas have in common."""

    store: str
    cpus: int = 1
    gpus: float = 0
    accelerate: bool = True
    """False keeps it to the CPU even on a Mac."""
    scratch: str | None = None
    """A folder that all replicas see, if they are known to be on this machine."""
    code: UserCode = field(default_factory=UserCode)
    checkpoint_seconds: float = 300
    store_wait_seconds: float = 600


@dataclass(frozen=True)
class Place:
    """Where a replica is. The first of a team that spans machines listens on `port`."""

    node: str
    address: str
    port: int
    gpu: str | None


@dataclass(frozen=True)
class Done(Generic[T]):
    value: T


@dataclass(frozen=True)
class Failure:
    """An error that another try would only repeat."""

    cause: str
    files: dict[str, bytes] = field(default_factory=dict)
    """Evidence to keep beside the cause."""
    diverged: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, MasksweepError):
            return cls(redact(error), getattr(error, "files", {}), isinstance(error, Diverged))
        trace = redact("".join(traceback.format_exception(error)))
        return cls(redact(f"{type(error).__name__}: {error}").splitlines()[0][:500], {"traceback.txt": trace.encode()})


@dataclass(frozen=True)
class Saved:
    """The replica was asked to stop, and has saved what it could."""


@dataclass(frozen=True)
class TeamLost:
    """A collective failed. The cause is in NCCL's or gloo's own words."""

    cause: str


Answer = Done[T] | Failure | Saved | TeamLost
Failures = dict[str, Failure]
"""By step id."""


class StopRequested(Exception):
    """Unwinds a replica's work once it has been saved."""


@dataclass(frozen=True)
class Pulse:
    """A replica's answer to "how is it going?"."""

    share: float
    """Of the training, or of the evaluations."""
    curve: Curve
    notes: list[str]
    idle_seconds: float
    where: str | None
    """The line that its work is at, if it has any."""
    outage: str | None = None
    """Why it is waiting for the store, if it is."""


@dataclass(frozen=True)
class Rung:
    """Where a candidate has paused."""

    epoch: int
    score: float | None
    """None if it was not measured there."""
    curve: Curve
    merit: Merit | None = None


class Stage(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    TRAINING = "training"
    EVALUATING = "evaluating"
    STOPPED = "stopped"


@dataclass
class TrialProgress:
    """What a trial tells the launcher, about once a second."""

    stage: Stage = Stage.STARTING
    waiting_for: str = ""
    """Who holds one of its steps."""
    share: float = 0.0
    curve: Curve = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """Causes, by step id."""
    devices: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stall: str | None = None
    outage: str | None = None
    """Why a replica is waiting for the store, if one is."""
    unsaved: bool = False
    """It was stopped, and its replicas did not save."""
    open_steps: list[str] = field(default_factory=list)
    """The evaluations whose chunks are being taken, which others may help with."""
    rung: Rung | None = None
    """Said once. A trial that is asked for its next report goes on from there."""
    diverged: str | None = None
    """Why a candidate has ended early. That is a result, and no failure."""

    @property
    def working(self) -> bool:
        return self.stage in (Stage.TRAINING, Stage.EVALUATING)


class WorkSource(Protocol):
    """Hands out assignments, and follows each by its number."""

    def take(self, place_is_free: bool) -> Assignment | None:
        """What is best begun now, if anything. Without a free place it would queue."""

    def is_over(self) -> bool:
        """Nothing is left but to end the helpers."""

    def progress(self, number: int, progress: TrialProgress) -> bool:
        """Returns whether the trial is to go on."""

    def retrying(self, number: int) -> None: ...
    def finished(self, number: int, given_up: str | None) -> None: ...
