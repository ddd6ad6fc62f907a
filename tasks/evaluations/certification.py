"""The evaluation that every registered defence gets under its own kind, which certifies each image."""

import traceback
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PrivateAttr, create_model

from tasks.core.arrays import Arrays
from tasks.core.boxes import blank
from tasks.core.devices import upload
from tasks.core.errors import InputError, MasksweepError, NotApplicable
from tasks.core.registry import EVALUATIONS
from tasks.defences.answers import SharedAnswers
from tasks.defences.base import Defence
from tasks.defences.certifier import Certifier, Workload
from tasks.defences.claims import RIGHT_OR_ALERT, describe_promise
from tasks.defences.view_lists import NothingRemains
from tasks.evaluations.base import Outcome
from tasks.evaluations.certification_cost import EARLY_EXIT_SHARE, pass_cost, seconds_per_pass
from tasks.evaluations.declarations import ACCURACY, PERCENT, CertifiedDefence, Declarations, Metric, PassCost
from tasks.evaluations.defence_evaluation import DefenceEvaluation
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.verdicts import verdict_columns, verdict_metrics
from tasks.models import purity
from tasks.models.setup import ModelSetup

_OTHER_MEASURES = {
    "alert": "alert_rate",
    "certified_by_margin": "certified_by_margin_accuracy",
    "certified_positions": "certified_positions",
}
"""The metric that is the mean of each column which only some defences have."""


class Certification(DefenceEvaluation):
    """Certifies a model behind one defence. `certification_class` makes a subclass for each."""

    defence_class: ClassVar[type[Defence]]
    shares_views = True
    if TYPE_CHECKING:
        defence: Defence

    # `resolve` sets these.
    _classes: int = PrivateAttr(2)
    _most_views: int = PrivateAttr(0)
    _cost: PassCost = PrivateAttr(PassCost())

    def resolve(self, setup: ModelSetup) -> list[Self]:
        """Fit the defence to this model. Raise `InputError` or `NotApplicable` if it cannot be certified that way."""
        if setup.model.impurity is not None:
            raise purity.refusal(setup.model.impurity)
        (resolved,) = super().resolve(setup)
        resolved._classes = max(setup.outputs, 2)
        try:
            workload = resolved.workload()
        except NothingRemains as reason:  # no error, since the same masks may suit the sweep's other models
            raise NotApplicable(str(reason)) from None
        resolved._most_views = workload.most_views
        resolved._cost = pass_cost(resolved.certifier(), workload, setup, resolved._unit)
        return [resolved]

    def certifier(self) -> Certifier[Any]:
        """Return the defence, set up for the model that `resolve` was given."""
        assert self._image is not None and self.patch is not None, "the evaluation has not been resolved"
        return self.defence.build(self.patch, self._image, self._unit)

    def workload(self) -> Workload:
        """Describe the views that the defence needs of an image. This runs a plug-in's rule, and reports its errors."""
        try:
            return self.certifier().workload(self._classes)
        except Exception as error:
            if isinstance(error, MasksweepError | NotApplicable) or self.defence.is_built_in():
                raise
            frames = traceback.walk_tb(error.__traceback__)
            own = [(frame, line) for frame, line in frames if frame.f_globals["__name__"] == self.defence.__module__]
            where = f" at {own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else ""
            raise InputError(
                f"the defence {self.defence.kind} failed{where}: {type(error).__name__}: {error}"
            ) from error

    def verdicts(self, chunk: Chunk, exhaustive: bool = False) -> list[Any]:
        """Certify each image of a batch, reusing any masked predictions that other evaluations have made for it."""
        key = (SharedAnswers, self.precision)
        # The cache is put back only on success. After an error, it may hold answers that have not passed their audit.
        shared = chunk.memo.pop(key, None) or SharedAnswers(len(chunk))
        verdicts = self.certifier().certify(self.scorer(chunk.loaded), chunk.images, chunk.labels, exhaustive, shared)
        chunk.memo[key] = shared
        return verdicts

    def masked_images(self, chunk: Chunk, boxes: np.ndarray) -> torch.Tensor:
        """Return a batch's first V images with masks [V, K, 4] painted on, for display.

        Masks that really drop tokens are painted in the fill colour too.
        """
        scorer = self.scorer(chunk.loaded)
        return blank(chunk.images[: len(boxes)], upload(boxes, scorer.device), scorer.fill)

    def examples(self, chunk: Chunk) -> Arrays:
        """Make example pictures: a batch's first images, each under a different one of the defence's masks."""
        views = self.workload().first
        spread = views[np.linspace(1, len(views), EXAMPLES).astype(int) - 1]
        return chunk.examples(self.masked_images(chunk, spread[: len(chunk)]))

    def illustrate(self, chunk: Chunk) -> torch.Tensor:
        views = self.workload().sample
        return self.masked_images(chunk, views[[rng.integers(len(views)) for rng in chunk.rngs("preview")]])

    def passes(self, setup: ModelSetup) -> float:
        return self._cost.of(self._most_views)

    def stops_early(self) -> bool:
        """Tell whether the evaluation skips an image's other views once one has ruled out its certificate."""
        return self.certifier().exits_early

    def timing_key(self) -> Hashable:
        return self.precision, self.fill, self.defence.kind, self._most_views, self.stops_early()

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """Time the defence on a few images, and return the seconds per forward pass, to estimate a sweep's duration.

        Double masking normally stops at an image's first wrong prediction. The model is untrained when it is timed, so
        that early exit is turned off, and the result is scaled down by what it typically saves.
        """
        per_pass = seconds_per_pass(self.certifier(), self.workload(), self._cost, self.scorer(chunk.loaded), chunk)
        return per_pass * EARLY_EXIT_SHARE if self.stops_early() else per_pass

    def needs_only_top_class(self) -> bool:
        return self.defence.needs_only_top_class()

    def certified_defence(self) -> CertifiedDefence:
        assert self.patch is not None, "the evaluation has not been resolved"
        defence = self.defence
        settings = defence.saved(self.patch) | {"fill": self.fill}
        promise = describe_promise(settings, defence.promise)
        return CertifiedDefence(
            settings,
            "certified_accuracy",
            promise,
            self._cost,
            preference=int(defence.preference()),
            cost_setting=defence.cost_setting(),
            plugin_digest=defence.plugin_digest(),
        )

    @classmethod
    def declarations(cls) -> Declarations:
        declared = Declarations(
            metrics=dict.fromkeys(("certified_accuracy", "defended_accuracy", "undefended_accuracy"), ACCURACY),
            against_cost=True,
            column_groups=("masks", "patch") if "masks" in cls.setting_fields() else None,
            against_passes=True,
            side_by_side={"defended_accuracy": "Clean", "certified_accuracy": "Certified"},
            answer="defended",
        )
        if cls.defence_class.promise != RIGHT_OR_ALERT:
            return declared
        metrics = {
            "certified_accuracy": replace(ACCURACY, label="certified detection accuracy"),
            "alert_rate": Metric("alert rate", PERCENT, better="lower", hits=True),
        }
        return replace(
            declared,
            metrics=declared.metrics | metrics,
            against_cost=False,
            side_by_side=declared.side_by_side | {"alert_rate": "Alert rate"},
            answer="undefended",
        )

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        return Outcome(verdict_columns(self.verdicts(chunk), self.defence.result_columns()), self.examples(chunk))

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return verdict_metrics(rows) | {
            name: rows[column] for column, name in _OTHER_MEASURES.items() if column in rows
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the evaluation by its kind, since a class that was made at run time has no name to import."""
        return _blank, (self.kind,), self.__getstate__()


def _blank(kind: str) -> Any:
    return object.__new__(EVALUATIONS.find(kind))


def certification_class(defence: type[Defence], base: type[Certification] = Certification) -> type[Certification]:
    """Make the class of the evaluation that certifies a defence. It has the defence's kind, version and settings."""
    fill = Field(defence.fills[0], description=base.model_fields["fill"].description)
    fields: dict[str, Any] = {"fill": (Literal[defence.fills], fill)}
    # With the defence's module, it counts as built in or as a plug-in alike, and its ids follow the same code.
    made = create_model(
        defence.__name__, __base__=base, __module__=defence.__module__, __doc__=defence.__doc__, **fields
    )
    made.defence_class = defence
    made.kind = defence.kind
    made.version = defence.version
    made.levels = defence.levels
    return made


def certification_of(defence: Defence, **settings: Any) -> Certification:
    """Return the evaluation that certifies this defence. `settings` are the evaluation's own, such as `patch`."""
    certification: Certification = EVALUATIONS.find(defence.kind)(defence=defence, **settings)
    return certification
