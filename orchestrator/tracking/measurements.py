"""Converts a cell's numbers to MLflow metrics: training curves, results, series of results, and device use."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Final, NamedTuple, cast

from orchestrator.results.series import Progression, code_digest_of, progressions
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.core.hashing import digest_of
from tasks.core.values import Curve
from tasks.evaluations.axes import axis_of

_CURVES: Final = {
    **{name: f"train/{name}" for name in ("loss", "accuracy", "search_passes", "images_per_second", "lr")},
    **{name: f"holdout/{name}" for name in ("clean_accuracy", "certified_accuracy", "score")},
}
"""The MLflow metric key for each value in a training curve's points."""
_MOST_DECIMALS = 9


class Measurement(NamedTuple):
    """One point of one MLflow metric."""

    key: str
    value: float
    step: int = 0
    """The point's place on MLflow's x axis."""
    time: float | None = None
    """In seconds since 1970. The default is the time of logging."""


def metric_key(title: str, metric: str) -> str:
    """Join an evaluation's title and a metric's name into a key that MLflow accepts.

    MLflow allows at most 250 characters from a small set, and no part that looks like a path out of a folder.
    """
    key = re.sub(r"[^\w .:/-]|\.(?=\.)|(?<=/)[./]", "_", f"{title}/{metric}".replace("%", "pct"))
    return key if len(key) <= 250 else f"{key[:200]}_{digest_of(key)[:8]}/{metric[-40:]}"


def is_history(key: str) -> bool:
    """Return whether the MLflow metric named `key` is a training curve or a reading of hardware use.

    A point of such a metric keeps the value that it was first logged with, even if a resumed training repeats that step
    and measures another.
    """
    return key in _CURVES.values() or key.startswith("system/")


def curve_points(curve: Curve) -> list[Measurement]:
    """Convert a training curve to `train/...` and `holdout/...` metrics, by optimiser step."""
    return [
        Measurement(key, cast(float, point.get(name)), point["step"])
        for name, key in _CURVES.items()
        for point in curve
        if point.get(name) is not None
    ]


def _metric_values(state: CellState, step: EvaluationRecord) -> dict[str, float]:
    manifest = state.manifest_of(step)
    return {name: measured["value"] for name, measured in manifest.metrics.items()} if manifest else {}


def results(state: CellState) -> Iterator[Measurement]:
    """Yield a cell's training time and the metrics of its finished evaluations."""
    if state.training:
        yield Measurement("train/seconds", state.training.result["seconds"])
    for step in state.record.evaluations:
        for name, value in _metric_values(state, step).items():
            yield Measurement(metric_key(step.title, name), value)


def _whole_factor(levels: list[float]) -> int | None:
    """Return the least power of ten that turns all these values into 64-bit whole numbers, or None if none does."""
    for decimals in range(_MOST_DECIMALS + 1):
        factor = 10**decimals
        scaled = [level * factor for level in levels]
        if all(abs(number - round(number)) <= 1e-9 * abs(number) < 1e9 for number in scaled):
            return factor
    return None


def series(sweep: SweepMap, state: CellState) -> Iterator[Measurement]:
    """Yield a cell's results as `series/...` metrics, with a setting such as the patch size on MLflow's x axis.

    MLflow's chart view then draws one line per run, such as accuracy against the patch size.
    """
    for kind in dict.fromkeys(step.kind for step in state.record.evaluations):
        for progression in progressions(step for step in state.record.evaluations if step.kind == kind):
            yield from _series_points(sweep, state, kind, progression)


def _series_points(sweep: SweepMap, state: CellState, kind: str, progression: Progression) -> Iterator[Measurement]:
    """Yield the MLflow points for each metric of some evaluations that differ in one numeric setting.

    The setting's value becomes the MLflow step, which must be a whole number. Fractional values are therefore
    multiplied by a power of ten, and the metric's name then ends in that factor, such as "x100".
    """
    axis = axis_of(progression.setting, sweep.declarations.get(kind))
    factor = _whole_factor([axis.scale * level for level in progression.steps])
    if factor is None:
        return
    against = axis.label.lower()
    if axis.unit:
        against += f" in {axis.unit}"
    if factor > 1:
        against += f" x{factor}"
    title = "/".join(["series", kind, *progression.words])
    for level, step in progression.steps.items():
        for name, value in _metric_values(state, step).items():
            yield Measurement(metric_key(title, f"{name} by {against}"), value, round(axis.scale * level * factor))


def series_codes(state: CellState) -> dict[str, str]:
    """Return a hash of the code that ran a cell's finished evaluations, for each kind of evaluation."""
    return {step.kind: code_digest_of(manifest) for step, manifest in state.finished_evaluations()}


class TimeSpan(NamedTuple):
    """The start and end of work on a cell, in seconds since 1970, or None until a training or evaluation finishes."""

    start: float | None
    end: float | None


def time_span(state: CellState) -> TimeSpan:
    """Return when the work on a cell's finished training and evaluations began and ended, as far as is recorded."""
    moments = []
    for manifest in state.manifests.values():
        moments.append(datetime.fromisoformat(manifest.provenance["finished"]).timestamp())
        moments += manifest.provenance["usage"]["times"]
    return TimeSpan(min(moments, default=None), max(moments, default=None))


def device_use(state: CellState) -> Iterator[Measurement]:
    """Yield a cell's processor, memory and GPU readings as MLflow system metrics, by seconds since the cell began."""
    start = time_span(state).start or 0
    for manifest in state.manifests.values():
        usage = manifest.provenance["usage"]
        for name, values in usage["readings"].items():
            for moment, value in zip(usage["times"][1:], values, strict=True):
                yield Measurement(f"system/{name}", value, round(moment - start), moment)
