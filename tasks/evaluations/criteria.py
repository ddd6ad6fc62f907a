"""Chooses the metric by which hyperparameter tuning ranks its candidates, when the sweep file names none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tasks.core.errors import InputError, NotApplicable
from tasks.evaluations.base import Evaluation
from tasks.evaluations.certify import Certify
from tasks.evaluations.defence_evaluation import DefenceEvaluation
from tasks.evaluations.detect import Detect
from tasks.evaluations.smooth import Smooth
from tasks.models.setup import ModelSetup

QUICK_MASKS = 3
_CERTIFIED_BY: dict[str, type[Evaluation]] = {"certify": Certify, "detect": Detect, "smooth": Smooth}
_NOT_PART_OF_CERTIFICATE = {"precision", "inference", "exhaustive"}


@dataclass(frozen=True)
class Criterion:
    """An evaluation and one of its metrics, by which hyperparameter tuning ranks its candidates."""

    evaluation: Evaluation
    metric: str

    @property
    def higher_wins(self) -> bool:
        """Whether a higher value of the metric is better."""
        return type(self.evaluation).declarations().metric(self.metric).better == "higher"


def _certifications_of(evaluation: DefenceEvaluation) -> Iterator[Evaluation]:
    """Yield evaluations that certify the defence which `evaluation` certifies or attacks, the quickest first."""
    cls = _CERTIFIED_BY[evaluation.defence_name()]
    shared = cls.model_fields.keys() - _NOT_PART_OF_CERTIFICATE
    settings = evaluation.model_dump(include=shared, exclude_unset=True, exclude_none=True)
    if cls is Certify and settings.get("patches", 1) == 1:  # against more patches, so few masks certify nothing
        yield cls.model_validate(settings | {"masks": QUICK_MASKS})
    yield cls.model_validate(settings)


def _ranking_metric(evaluation: Evaluation) -> str | None:
    """Return an evaluation's headline metric if it can rank candidates, which needs labels and a declared direction."""
    cls = type(evaluation)
    declared = cls.declarations()
    if not evaluation.needs_labels:
        return None
    if cls.metrics is Evaluation.metrics:
        return "accuracy"
    # A plug-in that overrides `metrics` but inherits `declarations` may not even have the declared metrics.
    nearest_override = next(vars(base) for base in cls.__mro__ if {"metrics", "declarations"} & vars(base).keys())
    headline = next(iter(declared.metrics), "")
    return headline if "declarations" in nearest_override and declared.metric(headline).better else None


def default_criteria(evaluations: Sequence[Evaluation]) -> list[Criterion]:
    """List the criteria for tuning that follow from a sweep's evaluations, the most suitable first.

    Defences come first, in the file's order. Any other kind of evaluation is taken at the middle one of its swept
    settings, since the first often hides nothing and the last one everything. Double masking is the last resort.
    """
    defences = []
    others_by_kind: dict[str, list[Criterion]] = {}
    for evaluation in evaluations:
        if isinstance(evaluation, DefenceEvaluation) and evaluation.is_built_in():
            defences += [Criterion(found, "certified_accuracy") for found in _certifications_of(evaluation)]
            continue
        metric = _ranking_metric(evaluation)
        if metric and isinstance(evaluation, DefenceEvaluation):
            defences.append(Criterion(evaluation, metric))
        elif metric:
            others_by_kind.setdefault(evaluation.kind, []).append(Criterion(evaluation, metric))
    middles = [levels[len(levels) // 2] for levels in others_by_kind.values()]
    return [*defences, *middles, Criterion(Certify(masks=QUICK_MASKS), "certified_accuracy")]


def first_that_applies(criteria: Sequence[Criterion], setup: ModelSetup) -> Criterion:
    """Return the first tuning criterion that can score this model on this data set.

    If none can, return the last, so that using it raises an error that says why.
    """
    for criterion in criteria:
        with suppress(InputError, NotApplicable):
            resolved = criterion.evaluation.resolve(setup)
            return criterion if len(resolved) == 1 else replace(criterion, evaluation=resolved[len(resolved) // 2])
    return criteria[-1]
