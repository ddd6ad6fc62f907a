"""Base classes for evaluations of a model behind a defence, which certify it or attack it."""

import math
import traceback
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pydantic import PrivateAttr

from tasks.core.arrays import Arrays
from tasks.core.boxes import blank, remaining_units
from tasks.core.devices import upload
from tasks.core.errors import InputError, MasksweepError, NotApplicable
from tasks.core.settings import MaskFill, patch_area
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Columns
from tasks.defences.answers import SharedAnswers
from tasks.defences.certifier import ALERT, SAMPLE_VIEWS, Certifier, Workload, evenly_spaced
from tasks.defences.claims import describe_promise
from tasks.defences.view_lists import NothingRemains
from tasks.evaluations.declarations import ACCURACY, CertifiedDefence, Declarations, PassCost, TitlePart
from tasks.evaluations.defence_settings import WithDefence
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.models import purity
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds
from tasks.scoring.scorer import ViewScorer

EARLY_EXIT_SHARE = 0.55
"""The share of the views that early exit still needs, if half of the images are certified."""


def _pass_cost(certifier: Certifier[Any], workload: Workload, setup: ModelSetup, unit: MaskUnit) -> PassCost:
    """Estimate a defence's forward passes per image and per masked view of it.

    Dropped tokens make a view cheaper, and so do transformer blocks that run only once for all of an image's views.
    """
    if unit == PIXELS:
        return PassCost(int(certifier.scores_unmasked))
    kept, kept_are_untouched = remaining_units(workload.sample, setup.size, unit)
    shared_part = (setup.model.anatomy.local_share or 0) if kept_are_untouched else 0
    per_image = 1 if certifier.scores_unmasked else shared_part
    return PassCost(per_image, float(kept.mean()) * (1 - shared_part))


class DefenceEvaluation(WithDefence):
    """Base class for evaluations of a defended model."""

    # `resolve` sets these.
    _image: Size | None = PrivateAttr(None)
    _unit: MaskUnit = PrivateAttr(PIXELS)
    _classes: int = PrivateAttr(2)
    _most_views: int = PrivateAttr(0)
    _cost: PassCost = PrivateAttr(PassCost())

    def resolve(self, setup: ModelSetup) -> list[Self]:
        """Return a list of one copy of this evaluation, with the patch size and mask fill that apply to this model.

        The patch defaults to the sweep's, and is converted to pixels unless it may have any shape. A windowed ViT
        always gets the fill "drop". Raises `InputError` or `NotApplicable` if the model cannot be certified with these
        masks.
        """
        if setup.model.impurity is not None:
            raise purity.refusal(setup.model.impurity)
        fill: MaskFill = "drop" if setup.model.anatomy.windowed else self.fill
        patch = self.defence.settled_patch(self.patch or setup.patch, setup.size)
        resolved = self.model_copy(update={"patch": patch, "fill": fill})
        resolved._image = setup.size
        resolved._unit = setup.model.anatomy.mask_unit(fill)
        resolved._classes = max(setup.outputs, 2)
        try:
            workload = resolved.workload()
        except NothingRemains as reason:  # no error, since the same masks may suit the sweep's other models
            raise NotApplicable(str(reason)) from None
        resolved._most_views = workload.most_views
        resolved._cost = _pass_cost(resolved.certifier(), workload, setup, resolved._unit)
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

    def grid(self) -> Size | None:
        """Return the number of rows and columns of masks really used, which a small image can make fewer than asked.

        It is None before `resolve`, and for masks that do not form one grid.
        """
        if self._image is None or self.patch is None:
            return None
        return self.defence.mask_grid(self.patch, self._image, self._unit)

    def scorer(self, chunk: Chunk) -> ViewScorer:
        """Return the `ViewScorer` that runs the model on masked images, with this evaluation's fill and precision."""
        return chunk.loaded.scorer(self.fill, self.precision, self.defence.colour(self.fill))

    def verdicts(self, chunk: Chunk, exhaustive: bool = False) -> list[Any]:
        """Certify each image of a batch, reusing any masked predictions that other evaluations have made for it."""
        key = (SharedAnswers, self.precision)
        # The cache is put back only on success. After an error, it may hold answers that have not passed their audit.
        shared = chunk.memo.pop(key, None) or SharedAnswers(len(chunk))
        verdicts = self.certifier().certify(self.scorer(chunk), chunk.images, chunk.labels, exhaustive, shared)
        chunk.memo[key] = shared
        return verdicts

    def masked_images(self, chunk: Chunk, boxes: np.ndarray) -> torch.Tensor:
        """Return a batch's first V images with masks [V, K, 4] painted on, for display.

        Masks that really drop tokens are painted in the fill colour too.
        """
        scorer = self.scorer(chunk)
        return blank(chunk.images[: len(boxes)], upload(boxes, scorer.device), scorer.fill)

    def examples(self, chunk: Chunk) -> Arrays:
        """Make example pictures: a batch's first images, each under a different one of the defence's masks."""
        views = self.workload().first
        spread = views[np.linspace(1, len(views), EXAMPLES).astype(int) - 1]
        return chunk.examples(self.masked_images(chunk, spread[: len(chunk)]))

    def illustrate(self, chunk: Chunk) -> torch.Tensor:
        views = self.workload().sample
        return self.masked_images(chunk, views[[rng.integers(len(views)) for rng in chunk.rngs("preview")]])

    @classmethod
    def declarations(cls) -> Declarations:
        has_masks = "masks" in cls.setting_fields()
        return Declarations({"accuracy": ACCURACY}, column_groups=("masks", "patch") if has_masks else None)

    def columns(self) -> Columns:
        columns = super().columns()
        grid = self.grid()
        if grid:
            columns["mask_rows"], columns["mask_columns"] = grid
        if self._image and self.patch and columns.get("shape") == "any":
            columns["patch_area"] = patch_area(self.patch, self._image)
        return columns

    def title_settings(self) -> Columns:
        """Return the settings for the title. If fewer masks fit than were asked for, the title gives both numbers."""
        settings = super().title_settings()
        grid = self.grid()
        if grid is None or grid == (settings["masks"], settings["masks"]):
            return settings
        return settings | {"masks": f"{grid[0]}x{grid[1]}", "asked": settings["masks"]}

    def label_parts(self, varying: Collection[str]) -> list[TitlePart]:
        """Return the phrases that describe the evaluation's settings in reports, such as "39px" and "6x6".

        Settings such as `patches` and `cascade` are left out at their defaults, even if they vary in the sweep.
        """
        return super().label_parts(set(varying) - self.later_settings().keys())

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
        scorer = self.scorer(chunk)
        views_to_time = 16 * scorer.batch_size
        images = min(math.ceil(views_to_time / max(self._most_views, 1)), len(chunk))
        sample = evenly_spaced(self.workload().sample, views_to_time)
        boxes, masks = np.unique(sample.reshape(-1, 4), axis=0, return_inverse=True)

        def score_all_views() -> None:
            self.certifier().certify(scorer, chunk.images[:images], chunk.labels[:images], exhaustive=True)

        def score_sample() -> None:
            for group in scorer.groups(chunk.images[:1], boxes, reuse=False):
                group.score(np.zeros(len(sample), int), *masks.reshape(len(sample), -1).T)

        if self._most_views <= SAMPLE_VIEWS:
            per_pass = seconds(score_all_views, scorer.device) / images / self._cost.of(self._most_views)
        else:
            per_pass = seconds(score_sample, scorer.device) / self._cost.of(len(sample))
        return per_pass * EARLY_EXIT_SHARE if self.stops_early() else per_pass


def defended_labels(rows: pd.DataFrame) -> pd.Series:
    """Return the defence's answer in each row of results. A detector's rows have the unmasked label and an alert."""
    return rows["defended"] if "defended" in rows else rows["undefended"].mask(rows["alert"], ALERT)


class CertifyingEvaluation(DefenceEvaluation):
    """Base class for evaluations that certify each image, and report certified, defended and undefended accuracy."""

    shares_views = True

    @classmethod
    def declarations(cls) -> Declarations:
        names = ("certified_accuracy", "defended_accuracy", "undefended_accuracy")
        return replace(
            super().declarations(),
            metrics=dict.fromkeys(names, ACCURACY),
            against_cost=True,
            against_passes=True,
            side_by_side={"defended_accuracy": "Clean", "certified_accuracy": "Certified"},
            answer="defended",
        )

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

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        metrics = {"defended_accuracy": defended_labels(rows) == rows["label"], "certified_accuracy": rows["certified"]}
        if "undefended" not in rows:
            return metrics
        return {
            "undefended_accuracy": (rows["undefended"] == rows["label"]).where(rows["undefended"].notna())
        } | metrics
