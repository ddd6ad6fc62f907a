"""Evaluations that differ in one numeric setting alone: a curve in the report, and a chart in MLflow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orchestrator.store.steps import Manifest
from orchestrator.store.sweep_map import EvaluationRecord
from tasks.core.hashing import digest_of
from tasks.evaluations.axes import levels_in, settings_in


@dataclass(frozen=True)
class Progression:
    setting: str
    words: tuple[str, ...]
    """The other settings."""
    steps: dict[float, EvaluationRecord]
    """By rising level."""


def code_of(evaluation: Manifest) -> str:
    """Stands for the code that made its results. Those of other code belong to no common curve or column."""
    return digest_of([evaluation.identity.get(key) for key in ("version", "plugin", "modules")])[:16]


def _words(groups: list[list[EvaluationRecord]], varying: list[str]) -> list[tuple[str, ...]]:
    """What each group's titles share. If that does not tell the groups apart, their other settings are spelled out."""
    shared = [[part for part in steps[0].parts if all(part in step.parts for step in steps)] for steps in groups]
    words = [tuple(part.text for part in parts) for parts in shared]
    if len(set(words)) == len(words):
        return words
    return [
        (*said, *(f"{key} {settings_in(steps[0].columns).get(key)}" for key in varying if key not in dict(parts)))
        for steps, parts, said in zip(groups, shared, words, strict=True)
    ]


def progressions(steps: Iterable[EvaluationRecord]) -> Iterator[Progression]:
    """Among steps of one kind, those of two levels or more."""
    read = [(step, settings_in(step.columns), levels_in(step.columns)) for step in steps if not step.not_applicable]
    keys = dict.fromkeys(key for _, settings, _ in read for key in settings)
    varying = [key for key in keys if len({repr(settings.get(key)) for _, settings, _ in read}) > 1]
    for setting in varying:
        groups: dict[str, dict[float, EvaluationRecord]] = {}
        for step, settings, levels in read:
            if setting in levels:
                others = repr([settings.get(key) for key in varying if key != setting])
                groups.setdefault(others, {}).setdefault(levels[setting], step)
        curves = [dict(sorted(group.items())) for group in groups.values() if len(group) > 1]
        words = _words([list(curve.values()) for curve in curves], [key for key in varying if key != setting])
        yield from (Progression(setting, said, curve) for said, curve in zip(words, curves, strict=True))
