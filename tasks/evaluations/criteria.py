"""Chooses the metric by which hyperparameter tuning ranks its candidates, when the sweep file names none."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tasks.core.errors import InputError, NotApplicable
from tasks.defences.base import Defence
from tasks.defences.built_in import QUICK_MASKS, DoubleMaskingDefence
from tasks.evaluations.base import Evaluation
from tasks.evaluations.certification import certification_of
from tasks.evaluations.defence_evaluation import DefenceEvaluation
from tasks.models.setup import ModelSetup


@dataclass(frozen=True)
class Criterion:
    """An evaluation and one of its metrics, by which hyperparameter tuning ranks its candidates."""

    evaluation: Evaluation
    metric: str

    @property
    def higher_wins(self) -> bool:
        """Whether a higher value of the metric is better."""
        return type(self.evaluation).declarations().metric(self.metric).better == "higher"


def _ranking_metric(evaluation: Evaluation) -> str | None:
    """Return the name of an evaluation's main metric, or None if tuning cannot rank candidates by it.

    The evaluation must use the true labels, and it must be known whether higher or lower values are better.
    """
    cls = type(evaluation)
    declared = cls.declarations()
    if not evaluation.needs_labels:
        return None
    if cls.metrics is Evaluation.metrics:
        return "accuracy"
    # A plug-in that overrides `metrics` but inherits `declarations` may not even have the declared metrics.
    nearest_override = next(vars(base) for base in cls.__mro__ if {"metrics", "declarations"} & vars(base).keys())
    headline = evaluation.tuning_metric()
    return headline if "declarations" in nearest_override and declared.metric(headline).better else None


def default_criteria(evaluations: Sequence[Evaluation]) -> list[Criterion]:
    """List the evaluations and metrics by which tuning could rank a sweep's candidates, the most suitable first.

    The sweep's certified defences come first, in order. Each other kind of evaluation then appears once: if the
    sweep runs it at several settings, such as 10%, 50% and 90% of the image hidden, the middle one is taken. The last
    entry is always certified accuracy under double masking with 3x3 masks.
    """
    defences = []
    others_by_kind: dict[str, list[Criterion]] = {}
    for evaluation in evaluations:
        metric = _ranking_metric(evaluation)
        if isinstance(evaluation, DefenceEvaluation) and isinstance(evaluation.defence, Defence):
            for defence in evaluation.defence.for_tuning():
                certification = certification_of(defence, patch=evaluation.patch, fill=evaluation.fill)
                defences.append(Criterion(certification, "certified_accuracy"))
        elif metric:
            others_by_kind.setdefault(evaluation.kind, []).append(Criterion(evaluation, metric))
    middles = [levels[len(levels) // 2] for levels in others_by_kind.values()]
    return [
        *defences,
        *middles,
        Criterion(certification_of(DoubleMaskingDefence(masks=QUICK_MASKS)), "certified_accuracy"),
    ]


def first_that_applies(criteria: Sequence[Criterion], setup: ModelSetup) -> Criterion:
    """Return the first tuning criterion that can score this model on this data set.

    If none can, return the last, so that using it raises an error that says why.
    """
    for criterion in criteria:
        with suppress(InputError, NotApplicable):
            resolved = criterion.evaluation.resolve(setup)
            return criterion if len(resolved) == 1 else replace(criterion, evaluation=resolved[len(resolved) // 2])
    return criteria[-1]
