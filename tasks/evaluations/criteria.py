"""What a search scores its candidates by, when the sweep file does not say."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tasks.core.errors import InputError, NotApplicable
from tasks.evaluations.base import Evaluation
from tasks.evaluations.certify import Certify
from tasks.evaluations.defended import DefenceEvaluation
from tasks.evaluations.detect import Detect
from tasks.evaluations.smooth import Smooth
from tasks.models.setup import ModelSetup

QUICK_MASKS = 3
_CERTIFIED_BY: dict[str, type[Evaluation]] = {"certify": Certify, "detect": Detect, "smooth": Smooth}
_SAME_CERTIFICATE = {"precision", "inference", "exhaustive"}


@dataclass(frozen=True)
class Criterion:
    """An evaluation, and the one of its metrics that ranks the candidates."""

    evaluation: Evaluation
    metric: str

    @property
    def higher_wins(self) -> bool:
        return type(self.evaluation).declarations().metric(self.metric).better == "higher"


def _certificates(evaluation: DefenceEvaluation) -> Iterator[Evaluation]:
    """The certificate of the defence that an evaluation certifies or attacks. A quicker form of it comes first."""
    cls = _CERTIFIED_BY[evaluation.defence_name()]
    shared = cls.model_fields.keys() - _SAME_CERTIFICATE
    settings = evaluation.model_dump(include=shared, exclude_unset=True, exclude_none=True)
    if cls is Certify and settings.get("patches", 1) == 1:  # against more patches, so few masks certify nothing
        yield cls.model_validate(settings | {"masks": QUICK_MASKS})
    yield cls.model_validate(settings)


def _headline(evaluation: Evaluation) -> str | None:
    """Its first metric, if that can rank. A plug-in that writes its own `metrics` must also have declared them."""
    cls, declared = type(evaluation), type(evaluation).declarations()
    if not evaluation.needs_labels:
        return None
    if cls.metrics is Evaluation.metrics:
        return "accuracy"
    nearest = next(vars(base) for base in cls.__mro__ if {"metrics", "declarations"} & vars(base).keys())
    first = next(iter(declared.metrics), "")
    return first if "declarations" in nearest and declared.metric(first).better else None


def default_criteria(evaluations: Sequence[Evaluation]) -> list[Criterion]:
    """Criteria that follow a sweep's evaluations, the most fitting first.

    Defences come first, in the file's order. Any other kind of evaluation is taken at the middle one of its levels,
    since the first level often hides nothing and the last one everything. Double masking is the last resort.
    """
    defences, others = [], dict[str, list[Criterion]]()
    for one in evaluations:
        if isinstance(one, DefenceEvaluation) and one.is_built_in():
            defences += [Criterion(certificate, "certified_accuracy") for certificate in _certificates(one)]
        elif metric := _headline(one):
            group = defences if isinstance(one, DefenceEvaluation) else others.setdefault(one.kind, [])
            group.append(Criterion(one, metric))
    middles = [levels[len(levels) // 2] for levels in others.values()]
    return [*defences, *middles, Criterion(Certify(masks=QUICK_MASKS), "certified_accuracy")]


def first_that_applies(criteria: Sequence[Criterion], setup: ModelSetup) -> Criterion:
    """The first criterion that can score this model on this data. Failing that the last, whose refusal says why."""
    for criterion in criteria:
        with suppress(InputError, NotApplicable):
            resolved = criterion.evaluation.resolve(setup)
            return criterion if len(resolved) == 1 else replace(criterion, evaluation=resolved[len(resolved) // 2])
    return criteria[-1]
