"""What a search has drawn and decided. With the steps' manifests, that is all that it needs in order to go on."""

import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from orchestrator.store import layout
from orchestrator.store.steps import Store
from tasks.core.errors import InputError
from tasks.core.values import Curve, Merit

REDUCTION = 3  # ASHA lets one candidate in this many go on, for this many times the epochs
Point = dict[str, float]
"""A value for each setting that varies: a range's number, or a place in a list."""


@dataclass(frozen=True)
class Dimension:
    low: float
    high: float
    log: bool = False
    whole: bool = False
    choice: bool = False
    """Its numbers are places in a list, and so have no order."""


@dataclass(frozen=True)
class RungScore:
    candidate: int
    epoch: int
    score: float
    merit: Merit | None = None
    """Older logs have none."""


@dataclass(frozen=True)
class Stop:
    epochs: float
    """The masked epochs that it had."""
    curve: Curve
    diverged: str | None = None
    """The error, if it was not the scheduler that stopped it."""

    @property
    def cause(self) -> str:
        flaw = self.merit["flaw"] if self.merit else ""
        return self.diverged or f"it lagged after epoch {self.epochs:g}" + (f", and {flaw}" if flaw else "")

    @property
    def merit(self) -> Merit | None:
        return None if self.diverged or not self.curve else self.curve[-1].get("merit")


@dataclass
class SearchLog:
    """Candidates count from 1."""

    drawn: list[Point] = field(default_factory=list)
    scores: list[RungScore] = field(default_factory=list)
    """In the order in which they came, on which ASHA's decisions depend."""
    stops: dict[int, Stop] = field(default_factory=dict)

    @classmethod
    def load(cls, store: Store, sweep: str, key: str) -> "SearchLog":
        name = layout.search_log(sweep, key)
        data = store.files.read(name)
        try:
            return TypeAdapter(cls).validate_python(json.loads(data or b"{}"))
        except ValueError as error:
            raise InputError(f"{store}/{name} is damaged. Delete it, and that search begins again.") from error

    def save(self, store: Store, sweep: str, key: str) -> None:
        store.files.write(layout.search_log(sweep, key), json.dumps(self, default=vars).encode())


@dataclass(frozen=True)
class SearchRecord:
    """Of one dataset x model x strategy, in a sweep's map."""

    label: str
    metric: str
    higher_wins: bool
    settings: list[str]
    """The training columns that vary."""
    dimensions: dict[str, Dimension]
    seed: int
    rungs: list[int]
    """The masked epochs after which candidates are compared."""


@dataclass(frozen=True)
class Candidate:
    search: str
    """The key of its record and its log."""
    number: int
    stop: Stop | None = None
    rungs: list[int] = field(default_factory=list)
    """Those that it has yet to pass."""
    merit: Merit | None = None
    """On the whole holdout, once it has finished. Older maps have none."""

    @property
    def flaw(self) -> str:
        """Why it cannot win, or why it ranks below its score."""
        return self.merit["flaw"] if self.merit else ""

    @property
    def is_barred(self) -> bool:
        """It has finished, and must not win."""
        return self.merit is not None and not self.merit["rank"]
