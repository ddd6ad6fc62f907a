"""What the store keeps about hyperparameter studies. The decisions themselves are made in `tuning/study.py`.

A study's log and its steps' manifests are all that a later run needs in order to continue it.
"""

import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from orchestrator.store import layout
from orchestrator.store.steps import Store
from tasks.core.errors import InputError
from tasks.core.values import Curve, Merit

Point = dict[str, float]
"""A value for each tuned hyperparameter: a number from its range, or an index into its list of choices."""


@dataclass(frozen=True)
class Dimension:
    """The values that one tuned hyperparameter can take, from `low` to `high` inclusive."""

    low: float
    high: float
    log: bool = False
    whole: bool = False
    choice: bool = False
    """Whether the numbers are indices into a list of choices, and so have no meaningful order."""


@dataclass(frozen=True)
class RungScore:
    """The score that one tuning candidate had on the holdout after a given epoch."""

    candidate: int
    epoch: int
    score: float
    merit: Merit | None = None
    """How the candidate ranked. Release 0.1.0 did not record this."""


@dataclass(frozen=True)
class Stop:
    """The record of a tuning candidate that ended early, because it scored behind its rivals or its loss diverged."""

    epochs: float
    """The masked epochs that it was trained for."""
    curve: Curve
    diverged: str | None = None
    """The error, if it diverged."""

    @property
    def cause(self) -> str:
        """Why the candidate was stopped, in words."""
        if self.diverged:
            return self.diverged
        cause = f"it lagged after epoch {self.epochs:g}"
        if self.merit and self.merit["flaw"]:
            cause += f", and {self.merit['flaw']}"
        return cause

    @property
    def merit(self) -> Merit | None:
        """The candidate's score and tie-breakers when it was stopped, or None if it diverged or they are unknown."""
        if self.diverged or not self.curve:
            return None
        return self.curve[-1].get("merit")


@dataclass
class StudyLog:
    """The decisions that a hyperparameter study has made so far. Candidates are numbered from 1."""

    drawn: list[Point] = field(default_factory=list)
    scores: list[RungScore] = field(default_factory=list)
    """In order of arrival, on which ASHA's decisions depend."""
    stops: dict[int, Stop] = field(default_factory=dict)

    @classmethod
    def load(cls, store: Store, sweep: str, key: str) -> "StudyLog":
        """Read a study's log from the store. A study that has not begun has an empty log."""
        name = layout.study_log(sweep, key)
        data = store.files.read(name)
        try:
            return TypeAdapter(cls).validate_python(json.loads(data or b"{}"))
        except ValueError as error:
            raise InputError(f"{store}/{name} is damaged. Delete it, and that study begins again.") from error

    def save(self, store: Store, sweep: str, key: str) -> None:
        """Write the log to the store, replacing the previous one."""
        store.files.write(layout.study_log(sweep, key), json.dumps(self, default=vars).encode())


@dataclass(frozen=True)
class StudyRecord:
    """The stored definition of a hyperparameter study: what is tuned, and by which metric."""

    label: str
    metric: str
    higher_wins: bool
    settings: list[str]
    """The names of the tuned hyperparameters."""
    dimensions: dict[str, Dimension]
    seed: int
    rungs: list[int]
    """The masked epochs after which candidates are compared."""


@dataclass(frozen=True)
class Candidate:
    """A cell's part in a hyperparameter study: which study, its number there, and how it has fared."""

    study: str
    """The key of the study's record and log."""
    number: int
    stop: Stop | None = None
    rungs: list[int] = field(default_factory=list)
    """The rungs that it has yet to pass."""
    merit: Merit | None = None
    """How it ranks on the whole holdout, once it has finished. Release 0.1.0 did not record this."""

    @property
    def flaw(self) -> str:
        """Why the candidate may not win, or ranks lower than its score suggests. Empty if neither applies.

        One such reason is that it always predicts one class.
        """
        return self.merit["flaw"] if self.merit else ""

    @property
    def is_barred(self) -> bool:
        """Whether the tuning candidate has finished and may not win, as when it always predicts one class."""
        return self.merit is not None and not self.merit["rank"]
