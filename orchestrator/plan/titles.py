"""Gives a cell's evaluations titles and labels that tell them apart."""

from collections import Counter
from dataclasses import replace

from orchestrator.plan.steps import EvaluationStep
from orchestrator.store.sweep_map import DATASET_COLUMN
from tasks.evaluations.declarations import TitlePart
from tasks.evaluations.titles import joined


def with_distinct_titles(steps: list[EvaluationStep]) -> list[EvaluationStep]:
    """Return the planned evaluations, each with a unique title and with a label that shows the settings that vary.

    A plug-in's titles may leave settings out. If two are then equal, the settings that vary are added to them.
    """
    title_counts = Counter(step.title for step in steps)
    varying_by_kind = _varying_settings(steps)
    titled = []
    for step in steps:
        evaluation = step.evaluation
        varying = varying_by_kind[evaluation.kind]
        if title_counts[step.title] > 1:
            settings = evaluation.model_dump(mode="json")
            added = [TitlePart(key, f"{key} {settings[key]!r}".replace("/", ":")) for key in varying]
            titled.append(replace(step, title=joined(step.title, added), parts=evaluation.label_parts(()) + added))
        else:
            titled.append(replace(step, parts=evaluation.label_parts(varying)))
    return titled


def on_other_dataset(step: EvaluationStep, dataset: str) -> EvaluationStep:
    """Return a planned evaluation that runs on another dataset than its cell's, and says so in its title."""
    part = TitlePart(DATASET_COLUMN, f"on {dataset}".replace("/", ":"))
    columns = step.columns | {DATASET_COLUMN: dataset}
    return replace(step, dataset=dataset, title=joined(step.title, [part]), parts=[*step.parts, part], columns=columns)


def _varying_settings(steps: list[EvaluationStep]) -> dict[str, list[str]]:
    """Return, for each kind of evaluation, the names of the settings that differ between evaluations of that kind."""
    values: dict[str, dict[str, set[str]]] = {}
    for step in steps:
        by_setting = values.setdefault(step.evaluation.kind, {})
        for key, value in step.evaluation.model_dump(mode="json").items():
            by_setting.setdefault(key, set()).add(repr(value))
    return {kind: [key for key, seen in by_setting.items() if len(seen) > 1] for kind, by_setting in values.items()}
