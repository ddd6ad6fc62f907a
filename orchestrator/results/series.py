"""Finds evaluations that differ in one numeric setting only, which make a curve in the report and in MLflow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orchestrator.store.steps import Manifest
from orchestrator.store.sweep_map import EvaluationRecord
from tasks.core.hashing import digest_of
from tasks.evaluations.axes import levels_in, settings_in


@dataclass(frozen=True)
class Progression:
    """Evaluations of one kind that differ only in the value of one numeric setting: the points of one curve."""

    setting: str
    words: tuple[str, ...]
    """The other settings in words, which tell this curve from others along the same setting."""
    steps: dict[float, EvaluationRecord]
    """The evaluation at each level, in rising order."""


def code_digest_of(evaluation: Manifest) -> str:
    """Return a short digest of the code that ran an evaluation. Results of different code must not share a curve."""
    return digest_of([evaluation.identity.get(key) for key in ("version", "plugin", "modules")])[:16]


def _curve_names(curves: list[list[EvaluationRecord]], other_settings: list[str]) -> list[tuple[str, ...]]:
    """Return a name for each curve, made of the words, such as "6x6", that the titles of all its evaluations share.

    If that gives two curves the same name, the values of `other_settings` are added to the names.
    """
    shared_parts = [[part for part in steps[0].parts if all(part in step.parts for step in steps)] for steps in curves]
    names = [tuple(part.text for part in parts) for parts in shared_parts]
    if len(set(names)) == len(names):
        return names
    longer_names = []
    for steps, parts, name in zip(curves, shared_parts, names, strict=True):
        settings = settings_in(steps[0].columns)
        unnamed = [key for key in other_settings if key not in dict(parts)]
        longer_names.append((*name, *(f"{key} {settings.get(key)}" for key in unnamed)))
    return longer_names


def progressions(steps: Iterable[EvaluationRecord]) -> Iterator[Progression]:
    """Yield every curve of two or more points that can be drawn through these evaluations, which are of one kind."""
    points = [(step, settings_in(step.columns), levels_in(step.columns)) for step in steps if not step.not_applicable]
    keys = dict.fromkeys(key for _, settings, _ in points for key in settings)
    varying = [key for key in keys if len({repr(settings.get(key)) for _, settings, _ in points}) > 1]
    for setting in varying:
        other_settings = [key for key in varying if key != setting]
        groups: dict[str, dict[float, EvaluationRecord]] = {}
        for step, settings, levels in points:
            if setting in levels:
                other_values = repr([settings.get(key) for key in other_settings])
                groups.setdefault(other_values, {}).setdefault(levels[setting], step)
        curves = [dict(sorted(group.items())) for group in groups.values() if len(group) > 1]
        names = _curve_names([list(curve.values()) for curve in curves], other_settings)
        for name, curve in zip(names, curves, strict=True):
            yield Progression(setting, name, curve)
