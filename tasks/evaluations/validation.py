"""Measuring a model between its epochs, on a small and fixed part of the holdout."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import nn

from tasks.core.errors import InputError, NotApplicable, suggest
from tasks.core.values import Validation
from tasks.evaluations.base import Evaluation
from tasks.evaluations.certify import Certify
from tasks.evaluations.loaded import Chunk, LoadedModel
from tasks.evaluations.merit import merit_of
from tasks.evaluations.tally import Part, Result, run_chunk, tally
from tasks.models.setup import ModelSetup

MOST_IMAGES = 256
CHUNK_IMAGES = 64


def validation_rows(count: int) -> np.ndarray:
    """Evenly spaced, so that a holdout which is sorted by class gives all of them."""
    return np.linspace(0, count - 1, min(count, MOST_IMAGES)).round().astype(int)


def cheap_certificate(evaluations: Sequence[Evaluation], setup: ModelSetup) -> Evaluation | None:
    """With the patch and the fill of the sweep's first certificate, and 3x3 masks if those can work."""
    first = next((one for one in evaluations if isinstance(one, Certify)), Certify())
    for masks in (3, 6):
        with suppress(InputError, NotApplicable):
            return Certify(masks=masks, patch=first.patch, fill=first.fill, precision=first.precision).resolve(setup)[0]
    return None


def detached_copy(model: nn.Module) -> nn.Module:
    """Evaluating changes a model's mode and its gradients' flags, so it is never done on the one that is trained."""
    twin = copy.deepcopy(model)
    twin.zero_grad()
    return twin


class NoSuchMetric(InputError):
    """No later epoch would have it either."""


@dataclass(frozen=True)
class Validator:
    certificate: Evaluation | None
    by: Evaluation | None = None
    """What a search scores its candidates by, with `metric`."""
    metric: str = ""

    def measure(self, loaded: LoadedModel) -> Validation:
        evaluations = [one for one in (self.certificate, self.by) if one is not None]
        tallied, found = _results(evaluations, loaded), Validation()
        results = [{metric["metric"]: metric["value"] for metric in result.metrics} for result in tallied]
        if self.certificate is not None:
            found["clean_accuracy"] = results[0]["undefended_accuracy"]
            found["certified_accuracy"] = results[0]["certified_accuracy"]
            found["certified_by"] = self.certificate.title()
        if self.by is not None:
            if self.metric not in results[-1]:
                raise NoSuchMetric(f"tune.by gives no metric '{self.metric}'. {suggest(self.metric, results[-1])}")
            found["score"], found["scored_by"] = results[-1][self.metric], self.scored_by
            found["merit"] = merit_of(self.by, self.metric, tallied[-1].rows, found.get("clean_accuracy"))
        return found

    @property
    def scored_by(self) -> str:
        return f"{self.by.title()}/{self.metric}" if self.by else ""


def _results(evaluations: list[Evaluation], loaded: LoadedModel) -> list[Result]:
    """The evaluations go through each chunk together, and so share their views."""
    prepared = [evaluation.prepare(loaded) for evaluation in evaluations]
    parts: list[list[Part]] = [[] for _ in evaluations]
    for start in range(0, count := len(loaded.images), CHUNK_IMAGES):
        chunk = Chunk(loaded, loaded.images.decode(np.arange(start, min(start + CHUNK_IMAGES, count))))
        for evaluation, arrays, own in zip(evaluations, prepared, parts, strict=True):
            own.append(run_chunk(evaluation, chunk, arrays))
    return [tally(*each) for each in zip(evaluations, parts, prepared, strict=True)]
