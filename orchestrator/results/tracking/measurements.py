"""A cell's numbers as MLflow's metrics: curves, results, series and the device's use."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Final, NamedTuple, cast

from orchestrator.results.series import code_of, progressions
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.core.hashing import digest_of
from tasks.core.values import Curve
from tasks.evaluations.axes import axis_of

_CURVES: Final = {
    **{name: f"train/{name}" for name in ("loss", "accuracy", "search_passes", "images_per_second", "lr")},
    **{name: f"holdout/{name}" for name in ("clean_accuracy", "certified_accuracy", "score")},
}
"""Each key of a curve's points, and its metric."""
_MOST_DECIMALS = 9


class Measurement(NamedTuple):
    key: str
    value: float
    step: int = 0
    time: float | None = None
    """In seconds since 1970. Default: now."""


def metric_key(title: str, metric: str) -> str:
    """MLflow allows few characters in a key, and no part that looks like a way out of a folder."""
    key = re.sub(r"[^\w .:/-]|\.(?=\.)|(?<=/)[./]", "_", f"{title}/{metric}".replace("%", "pct"))
    return key if len(key) <= 250 else f"{key[:200]}_{digest_of(key)[:8]}/{metric[-40:]}"


def is_history(key: str) -> bool:
    """Its points stay as they were first logged, though a resumed training's speed differs."""
    return key in _CURVES.values() or key.startswith("system/")


def curve_points(curve: Curve) -> list[Measurement]:
    return [
        Measurement(key, cast(float, value), point["step"])
        for name, key in _CURVES.items()
        for point in curve
        if (value := point.get(name)) is not None
    ]


def _values(state: CellState, step: EvaluationRecord) -> dict[str, float]:
    manifest = state.manifests.get(step.id or "")
    return {measured["metric"]: measured["value"] for measured in manifest.result["metrics"]} if manifest else {}


def results(state: CellState) -> Iterator[Measurement]:
    if state.training:
        yield Measurement("train/seconds", state.training.result["seconds"])
    for step in state.record.evaluations:
        yield from (Measurement(metric_key(step.title, name), value) for name, value in _values(state, step).items())


def _whole_factor(levels: list[float]) -> int | None:
    """The least power of ten that makes them all whole numbers of 64 bits, as MLflow's steps are."""
    for factor in (10**decimals for decimals in range(_MOST_DECIMALS + 1)):
        scaled = [level * factor for level in levels]
        if all(abs(number - round(number)) <= 1e-9 * abs(number) < 1e9 for number in scaled):
            return factor
    return None


def series(sweep: SweepMap, state: CellState) -> Iterator[Measurement]:
    """A metric whose steps are the levels of a setting, which MLflow draws as one line for each run."""
    for kind in dict.fromkeys(step.kind for step in state.record.evaluations):
        for one in progressions(step for step in state.record.evaluations if step.kind == kind):
            axis = axis_of(one.setting, (sweep.declarations or {}).get(kind))
            if (factor := _whole_factor([axis.scale * level for level in one.steps])) is None:
                continue
            against = axis.label.lower() + f" in {axis.unit}" * bool(axis.unit) + f" x{factor}" * (factor > 1)
            for level, step in one.steps.items():
                for name, value in _values(state, step).items():
                    key = metric_key("/".join(["series", kind, *one.words]), f"{name} by {against}")
                    yield Measurement(key, value, round(axis.scale * level * factor))


def series_codes(state: CellState) -> dict[str, str]:
    """For each kind of evaluation that has results."""
    steps = (step for step in state.record.evaluations if step.id in state.manifests)
    return {step.kind: code_of(state.manifests[step.id or ""]) for step in steps}


def span(state: CellState) -> tuple[float | None, float | None]:
    """When its finished steps began and ended, in seconds since 1970, as far as that is known."""
    made = [manifest.provenance for manifest in state.manifests.values()]
    ends = [datetime.fromisoformat(provenance["finished"]).timestamp() for provenance in made]
    times = [moment for provenance in made if "usage" in provenance for moment in provenance["usage"]["times"]]
    return min(ends + times, default=None), max(ends + times, default=None)


def device_use(state: CellState) -> Iterator[Measurement]:
    """Under MLflow's own prefix for system metrics. A step is a second since the cell began."""
    start, _ = span(state)
    for usage in (m.provenance["usage"] for m in state.manifests.values() if "usage" in m.provenance):
        for name, values in usage["readings"].items():
            for moment, value in zip(usage["times"][1:], values, strict=True):
                yield Measurement(f"system/{name}", value, round(moment - (start or 0)), moment)
