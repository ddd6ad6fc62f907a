"""From a sweep's steps to estimates. Only seeds are ever pooled: all else that differs makes another estimate."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd

from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, NOT_APPLICABLE, CellState
from orchestrator.store.steps import Manifest, Store
from orchestrator.store.sweep_map import YIELDED, EvaluationRecord, SweepMap
from tasks.core.statistics import wilson_interval
from tasks.evaluations.published import PUBLISHED, PublishedResult

T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclass(frozen=True)
class Line:
    """One way to get weights for one data set: a model, a strategy, and any training settings that vary."""

    dataset: str
    model: str
    strategy: str
    variant: str
    sweep: str = ""
    """Only where several are compared."""

    @property
    def method(self) -> str:
        return f"{self.strategy} {re.sub(_SQUARE_PATCH, _PATCH_SIDE, self.variant)}".strip()

    @property
    def columns(self) -> dict[str, str]:
        return {key: value for key, value in vars(self).items() if value or key != "sweep"}

    def __str__(self) -> str:
        return " ".join(filter(None, (self.sweep and f"{self.sweep}:", self.dataset, self.model, self.method)))


_SQUARE_PATCH, _PATCH_SIDE = r"patch_h=(\d+) patch_w=\1\b", r"patch=\1px"


def short_names(
    lines: Collection[Line], keys: Iterable[str] = ("sweep", "dataset", "model", "method")
) -> dict[Line, str]:
    """Names that show only what varies."""
    varying = [key for key in keys if len({getattr(line, key) for line in lines}) > 1]
    return {line: " ".join(getattr(line, key) for key in varying) or f"{line.model} {line.method}" for line in lines}


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None
    spread: float | None
    """The standard deviation over seeds."""
    seeds: int
    images: int


@dataclass(eq=False)
class Series:
    """One evaluation of one line, over its seeds."""

    store: Store
    sweep: SweepMap
    line: Line
    step: EvaluationRecord
    states: list[CellState] = field(default_factory=list)
    steps: list[EvaluationRecord] = field(default_factory=list)
    """Each state's own step."""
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
    def condition(self) -> str:
        """The evaluation's title without its kind."""
        return ", ".join(self.settings()) or "default"

    @property
    def split(self) -> str | None:
        """None for a sweep that last ran before splits were recorded."""
        return next((state.record.facts.get("split") for state in self.states), None)

    @property
    def first(self) -> Manifest:
        """The step of its first finished seed."""
        return next(iter(self.manifests.values()))

    @property
    def fingerprint(self) -> str | None:
        """Of its images. Their names say nothing, since two data sets may both number theirs."""
        return self.first.identity["data"] if self.manifests else None

    @property
    def patched_input(self) -> str | None:
        """The input's size, if the evaluation has a patch: the same pixels are less of a threat to a larger one."""
        return self.states[0].record.facts.get("image_size") if self.step.columns.get("patch_h") else None

    @property
    def partial(self) -> bool:
        return self.status == DONE and set(self.statuses) != {DONE}

    @cached_property
    def metrics(self) -> list[str]:
        return list(
            dict.fromkeys(m["metric"] for manifest in self.manifests.values() for m in manifest.result["metrics"])
        )

    def scores_of(self, manifest: Manifest) -> pd.DataFrame:
        """Each metric by image."""
        table = self.store.table(manifest, layout.SCORES)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        return pd.DataFrame(columns, index=pd.Index(columns.pop("image"), dtype=object))

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Averaged over the seeds."""
        frames = list(map(self.scores_of, self.manifests.values()))
        return frames[0] if len(frames) == 1 else pd.concat(frames).groupby(level=0, sort=False).mean()

    @cached_property
    def _class_names(self) -> dict[int, str]:
        return self.sweep.class_names(self.states[0].record)

    def class_name(self, output: int) -> str:
        name = self._class_names.get(output, f"class {output}")
        return self.sweep.synsets.get(name, name)

    def training_mean(self, key: Literal["seconds", "search_passes"]) -> float | None:
        values = [state.training.result[key] for state in self.states if state.training]
        return sum(values) / len(values) if values else None

    def views_an_image(self) -> float:
        """For an evaluation that declares `against_passes`."""
        rows = (self.store.table(manifest, layout.ROWS) for manifest in self.manifests.values())
        return float(np.mean([table["passes"].to_numpy().mean() for table in rows]))

    def estimate(self, metric: str) -> Estimate | None:
        found = [m for manifest in self.manifests.values() for m in manifest.result["metrics"] if m["metric"] == metric]
        if not found:
            return None
        values, images = [m["value"] for m in found], min(m["n"] for m in found)
        mean = sum(values) / len(values)
        low, high = wilson_interval(mean, images) if found[0]["ci_low"] is not None else (None, None)
        return Estimate(
            mean, low, high, float(np.std(values, ddof=1)) if len(values) > 1 else None, len(values), images
        )

    def published(self, metric: str) -> PublishedResult | None:
        if self.sweep.published not in PUBLISHED or self.split == "holdout":
            return None
        columns = (self.states[0].record.columns if self.states else {}) | self.step.columns
        newer = {key.removesuffix(YIELDED): value for key, value in columns.items() if key.endswith(YIELDED)}
        ours = vars(self.line) | columns | newer | {"evaluation": self.step.kind}
        return next(
            (f for f in PUBLISHED[self.sweep.published].figures if f.metric == metric and f.applies_to(ours)), None
        )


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


def collect(store: Store, sweep: SweepMap, states: list[CellState]) -> list[Series]:
    """A search's candidates are left out, since their scores are on the holdout."""
    found: dict[tuple[Line, str], Series] = {}
    states = [state for state in states if not state.record.candidate]
    for line, state in zip(lines_of(states), states, strict=True):
        for step in state.record.evaluations:
            series = found.setdefault((line, step.title), Series(store, sweep, line, step))
            series.states.append(state)
            series.steps.append(step)
            series.statuses.append(state.status_of(step))
            if step.id in state.manifests:
                series.manifests[step.id] = state.manifests[step.id]
    return list(found.values())
