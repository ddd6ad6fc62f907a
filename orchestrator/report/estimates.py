"""From a sweep's steps to estimates. Only seeds are ever pooled: all else that differs makes another estimate."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, NOT_APPLICABLE, CellState
from orchestrator.store.steps import Manifest, Store
from orchestrator.store.sweep_map import YIELDED, EvaluationRecord, SweepMap
from tasks.core.statistics import holm, paired_p_value, wilson_interval
from tasks.evaluations.published import PUBLISHED, PublishedResult

ALPHA = 0.05


@dataclass(frozen=True)
class Line:
    """One way to get weights for one data set: a model, a strategy, and any training settings that vary."""

    dataset: str
    model: str
    strategy: str
    variant: str

    @property
    def method(self) -> str:
        return f"{self.strategy} {self.variant}".strip()


@dataclass(eq=False)
class Series:
    """One evaluation of one line, over its seeds."""

    store: Store
    line: Line
    step: EvaluationRecord
    states: list[CellState] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    """By step id, so that seeds which share a step count once."""

    @property
    def status(self) -> str:
        return next((s for s in (DONE, NOT_APPLICABLE, FAILED) if s in self.statuses), "unfinished")

    def settings(self, without: Collection[str] = ()) -> list[str]:
        """The evaluation's settings in words."""
        return [part.text for part in self.step.parts if part.setting not in without]

    @property
    def split(self) -> str | None:
        """None for a sweep that last ran before splits were recorded."""
        return next((state.record.facts.get("split") for state in self.states), None)

    @property
    def partial(self) -> bool:
        return self.status == DONE and set(self.statuses) != {DONE}

    @property
    def metrics(self) -> list[str]:
        return list(
            dict.fromkeys(m["metric"] for manifest in self.manifests.values() for m in manifest.result["metrics"])
        )

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Each metric by image, averaged over the seeds."""
        frames = [self.store.table(manifest, layout.SCORES).to_pandas() for manifest in self.manifests.values()]
        return pd.concat(frames).groupby("image").mean()

    def training_mean(self, key: Literal["seconds", "search_passes"]) -> float | None:
        values = [state.training.result[key] for state in self.states if state.training]
        return float(np.mean(values)) if values else None

    def views_an_image(self) -> float:
        """For an evaluation that declares `against_passes`."""
        rows = (self.store.table(manifest, layout.ROWS) for manifest in self.manifests.values())
        return float(np.mean([table["passes"].to_numpy().mean() for table in rows]))

    def estimate(self, metric: str) -> "Estimate | None":
        found = [m for manifest in self.manifests.values() for m in manifest.result["metrics"] if m["metric"] == metric]
        if not found:
            return None
        values, images = [m["value"] for m in found], min(m["n"] for m in found)
        mean = float(np.mean(values))
        low, high = wilson_interval(mean, images) if found[0]["ci_low"] is not None else (None, None)
        return Estimate(
            mean, low, high, float(np.std(values, ddof=1)) if len(values) > 1 else None, len(values), images
        )

    def published(self, paper: str | None, metric: str) -> PublishedResult | None:
        columns = (self.states[0].record.columns if self.states else {}) | self.step.columns
        newer = {key.removesuffix(YIELDED): value for key, value in columns.items() if key.endswith(YIELDED)}
        ours = columns | newer | vars(self.line) | {"evaluation": self.step.kind}
        figures = PUBLISHED[paper].figures if paper in PUBLISHED and self.split != "holdout" else []
        return next((f for f in figures if f.metric == metric and f.applies_to(ours)), None)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None
    spread: float | None
    """The standard deviation over seeds."""
    seeds: int
    images: int


def lines_of(states: list[CellState]) -> list[Line]:
    """Each cell's line. A training setting is named if it varies within a data set, model and strategy."""
    seen: dict[tuple[Any, ...], set[Any]] = {}
    names = [(n["dataset"], n["model"], n["strategy"]) for n in (state.record.names for state in states)]
    for name, state in zip(names, states, strict=True):
        for key, value in state.record.train.items():
            seen.setdefault((*name, key), set()).add(str(value))
    return [
        Line(
            *name, " ".join(f"{key}={value}" for key, value in state.record.train.items() if len(seen[*name, key]) > 1)
        )
        for name, state in zip(names, states, strict=True)
    ]


def collect(store: Store, states: list[CellState]) -> list[Series]:
    found: dict[tuple[Line, str], Series] = {}
    for line, state in zip(lines_of(states), states, strict=True):
        for step in state.record.evaluations:
            series = found.setdefault((line, step.title), Series(store, line, step))
            series.states.append(state)
            series.statuses.append(state.status_of(step))
            if step.id in state.manifests:
                series.manifests[step.id] = state.manifests[step.id]
    return list(found.values())


def excluded_lines(sweep: SweepMap) -> set[tuple[str, str, str]]:
    return {(names["dataset"], names["model"], names["strategy"]) for names in sweep.excluded}


@dataclass(frozen=True)
class Comparison:
    best: Series
    other: Series
    lead: float
    p_value: float
    adjusted: float


def compare(
    candidates: Iterable[Series], metric: str, lowest_wins: bool = False
) -> tuple[list[Series], list[Comparison]]:
    """The best with those that cannot be told from it, and the tests.

    All must be of one data set, model and evaluation.
    The best is picked from the data, so Holm's correction runs over all pairs, not just those with the best.
    """
    scored = [(series.scores[metric].dropna(), series) for series in candidates if metric in series.metrics]
    scored.sort(key=lambda pair: pair[0].mean() * (1 if lowest_wins else -1))
    if len(scored) < 2 or not all(scores.index.equals(scored[0][0].index) for scores, _ in scored):
        return [], []
    pairs = [(i, j) for i in range(len(scored)) for j in range(i + 1, len(scored))]
    raw = [paired_p_value(scored[i][0].to_numpy(), scored[j][0].to_numpy()) for i, j in pairs]
    tests = [
        Comparison(scored[0][1], scored[j][1], abs(scored[0][0].mean() - scored[j][0].mean()), p_value, adjusted)
        for (i, j), p_value, adjusted in zip(pairs, raw, holm(raw), strict=True)
        if i == 0
    ]
    return [scored[0][1], *(test.other for test in tests if test.adjusted >= ALPHA)], tests
