"""Reads a sweep file's `tune:` section, which turns the lists and ranges of a cell's settings into a study."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from orchestrator.sweep.document import Value
from orchestrator.sweep.evaluation_entries import read_evaluations
from orchestrator.sweep.validation import validated
from tasks.core.errors import suggest
from tasks.core.settings import Positive, Settings
from tasks.evaluations.base import Evaluation
from tasks.evaluations.criteria import Criterion, default_criteria

MAX_TRIALS = 1_000


class Tune(Settings):
    """The settings of hyperparameter tuning: how many candidates to try, and whether to stop poor ones early."""

    trials: Annotated[Positive, Field(le=MAX_TRIALS)] | None = None
    """The number of candidates for each dataset x model x strategy. Default: every combination of the lists."""
    scheduler: Literal["asha", "none"] = "asha"
    """asha stops the candidates that lag behind the others. none trains them all to the end."""


@dataclass(frozen=True)
class Tuning:
    """A sweep file's `tune:` section once it has been checked: its settings, and how candidates are scored."""

    settings: Tune
    criteria: list[Criterion]
    """The criterion that `by` gives. Without `by` there are several, and each study takes the first that applies."""
    at: Value
    """Where `by` is written, or else `tune`."""
    is_default: bool


def read_tuning(tune: Value, evaluations: list[Evaluation], folder: Path) -> Tuning:
    """Check a sweep file's `tune:` section, and return its settings and the criteria for scoring candidates.

    The section's `by` key gives the criterion. Without it, the criteria are derived from the sweep's `evaluations`.
    """
    pairs = tune.mapping()
    by = pairs.pop("by", None)
    settings = validated(Tune, pairs, tune, ("by",))
    if by is None:
        return Tuning(settings, default_criteria(evaluations), tune, is_default=True)
    return Tuning(settings, [_read_criterion(by, folder)], by, is_default=False)


def _read_criterion(at: Value, folder: Path) -> Criterion:
    by = at.mapping("kind")
    asked = by.pop("metric", None)
    if "dataset" in by:
        by["dataset"].refuse("candidates are scored on their own dataset's holdout. Move dataset: to evaluations.")
    (evaluation, *_), *others = read_evaluations(Value(by, at.where), folder)
    if others:
        at.refuse(f"by must be one evaluation, and this is {len(others) + 1}. Give each of its settings one value.")
    declared = type(evaluation).declarations()
    metric = str(asked.plain()) if asked else evaluation.tuning_metric()
    ranked = [name for name in declared.metrics if declared.metric(name).better]
    better = declared.metric(metric).better
    if better is None or (evaluation.is_built_in() and metric not in ranked):
        (asked or at).refuse(f"{evaluation.kind} has no metric '{metric}' to rank by. {suggest(metric, ranked)}")
    return Criterion(evaluation, metric)
