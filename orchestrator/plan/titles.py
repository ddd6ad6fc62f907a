"""Names for a cell's evaluations that tell them apart."""

from collections import Counter
from dataclasses import replace

from orchestrator.plan.steps import EvaluationStep
from tasks.evaluations.declarations import TitlePart
from tasks.evaluations.titles import joined


def told_apart(steps: list[EvaluationStep]) -> list[EvaluationStep]:
    """Each with a title of its own, even if a plug-in's titles leave settings out, and with its label's parts."""
    levels: dict[str, dict[str, set[str]]] = {}
    for step in steps:
        for key, value in step.evaluation.model_dump(mode="json").items():
            levels.setdefault(step.evaluation.kind, {}).setdefault(key, set()).add(repr(value))
    named, taken = [], Counter(step.title for step in steps)
    for step in steps:
        evaluation = step.evaluation
        varying = [key for key, values in levels[evaluation.kind].items() if len(values) > 1]
        if taken[step.title] > 1:
            settings = evaluation.model_dump(mode="json")
            added = [TitlePart(key, f"{key} {settings[key]!r}".replace("/", ":")) for key in varying]
            named.append(replace(step, title=joined(step.title, added), parts=evaluation.label_parts(()) + added))
        else:
            named.append(replace(step, parts=evaluation.label_parts(varying)))
    return named
