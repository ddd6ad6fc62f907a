"""Validates a model between training epochs, on a small and fixed part of the held-out images."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import nn

from tasks.core.errors import InputError, NotApplicable, suggest
from tasks.core.values import Validation
from tasks.defences.built_in import DoubleMaskingDefence
from tasks.evaluations.base import Evaluation
from tasks.evaluations.certification import certification_of
from tasks.evaluations.certify import Certify
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.evaluations.merit import merit_of
from tasks.evaluations.tally import EvaluationResult, Part, run_chunk, tally
from tasks.models.setup import ModelSetup

MOST_IMAGES = 256
CHUNK_IMAGES = 64


def validation_rows(count: int) -> np.ndarray:
    """Return the indices of at most `MOST_IMAGES` of `count` held-out images, on which to validate.

    They are evenly spaced, so that images which are sorted by class are sampled across the classes.
    """
    return np.linspace(0, count - 1, min(count, MOST_IMAGES)).round().astype(int)


def cheap_certificate(evaluations: Sequence[Evaluation], setup: ModelSetup) -> Evaluation | None:
    """Return a quick certification to run after each epoch, or None if the model cannot be certified.

    It has the patch, fill and precision of the sweep's first `certify`, with 3x3 masks if those can work and else 6x6.
    """
    first = next((evaluation for evaluation in evaluations if isinstance(evaluation, Certify)), None)
    settings = {"patch": first.patch, "fill": first.fill, "precision": first.precision} if first else {}
    for masks in (3, 6):
        with suppress(InputError, NotApplicable):
            return certification_of(DoubleMaskingDefence(masks=masks), **settings).resolve(setup)[0]
    return None


def detached_copy(model: nn.Module) -> nn.Module:
    """Return a copy of a model in training, without its gradients, that validation can change without harm."""
    twin = copy.deepcopy(model)
    twin.zero_grad()
    return twin


class NoSuchMetric(InputError):
    """Raised when the sweep file's `tune.by` names a metric that the evaluation chosen there does not compute."""


@dataclass(frozen=True)
class Validator:
    """Measures a model after a training epoch: its clean and certified accuracy, and its score for tuning."""

    certificate: Evaluation | None
    """The certification that gives the clean and certified accuracy, if the model can be certified."""
    by: Evaluation | None = None
    """The evaluation whose `metric` scores a tuning candidate."""
    metric: str = ""

    def measure(self, loaded: LoadedModel) -> Validation:
        """Evaluate a model on all of `loaded.images`, and return its clean and certified accuracy and its tuning score.

        The accuracies are left out if this validator has no `certificate` evaluation, and the score if it has no `by`.
        """
        evaluations = [evaluation for evaluation in (self.certificate, self.by) if evaluation is not None]
        results = _run_together(evaluations, loaded)
        means = [{metric["metric"]: metric["value"] for metric in result.metrics} for result in results]
        validation = Validation()
        if self.certificate is not None:
            validation["clean_accuracy"] = means[0]["undefended_accuracy"]
            validation["certified_accuracy"] = means[0]["certified_accuracy"]
            validation["certified_by"] = self.certificate.title()
        if self.by is not None:
            if self.metric not in means[-1]:
                raise NoSuchMetric(f"tune.by gives no metric '{self.metric}'. {suggest(self.metric, means[-1])}")
            validation["score"] = means[-1][self.metric]
            validation["scored_by"] = self.scored_by
            validation["merit"] = merit_of(self.by, self.metric, results[-1].rows, validation.get("clean_accuracy"))
        return validation

    @property
    def scored_by(self) -> str:
        """The name of the tuning score, such as "certify/5px/3x3/certified_accuracy". It is empty without tuning."""
        return f"{self.by.title()}/{self.metric}" if self.by else ""


def _run_together(evaluations: list[Evaluation], loaded: LoadedModel) -> list[EvaluationResult]:
    """Run several evaluations over all the images, one batch at a time, so that they can share masked predictions."""
    prepared = [evaluation.prepare(loaded) for evaluation in evaluations]
    parts: list[list[Part]] = [[] for _ in evaluations]
    count = len(loaded.images)
    for start in range(0, count, CHUNK_IMAGES):
        chunk = Chunk(loaded, loaded.images.decode(np.arange(start, min(start + CHUNK_IMAGES, count))))
        for evaluation, arrays, finished in zip(evaluations, prepared, parts, strict=True):
            finished.append(run_chunk(evaluation, chunk, arrays))
    return [tally(*arguments) for arguments in zip(evaluations, parts, prepared, strict=True)]
