"""Base classes for evaluations of a model behind a defence, which certify it or attack it."""

import math
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from pydantic import PrivateAttr

from tasks.core.arrays import Arrays
from tasks.core.boxes import blank, remaining_units
from tasks.core.devices import upload
from tasks.core.errors import NotApplicable
from tasks.core.settings import Fill, MaskFill, Masks, added_later, patch_area
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Columns
from tasks.defences.answers import SharedAnswers
from tasks.defences.base import Defence
from tasks.defences.claims import describe_promise
from tasks.defences.options import SETTINGS_OF, DefenceName, DefenceOptions, Inference, Patches, Shape
from tasks.defences.views import NothingRemains
from tasks.evaluations.base import PatchEvaluation
from tasks.evaluations.declarations import ACCURACY, CertifiedDefence, Declarations, PassCost, TitlePart
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.models import purity
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds
from tasks.scoring.scorer import ViewScorer

MOST_TIMED_VIEWS = 1000
"""A defence with more views per image than this is timed on a sample of its views."""
EARLY_EXIT_SHARE = 0.55
"""The share of the views that early exit still needs, if half of the images are certified."""


def _sample_of_views(defence: Defence[Any], count: int) -> np.ndarray:
    """Return the numbers of at most `count` of the masked views that a defence makes of an image, evenly spaced."""
    views = defence.first_views if defence.most_views == len(defence.first_views) else np.arange(1, defence.views.count)
    return views[np.unique(np.linspace(0, len(views) - 1, count).astype(int))]


def _pass_cost(defence: Defence[Any], setup: ModelSetup, unit: MaskUnit) -> PassCost:
    """Estimate a defence's forward passes per image and per masked view of it.

    Dropped tokens make a view cheaper, and so do transformer blocks that run only once for all of an image's views.
    """
    if unit == PIXELS:
        return PassCost(int(defence.scores_unmasked))
    boxes = defence.views.boxes_of(_sample_of_views(defence, 1000))
    kept, kept_are_untouched = remaining_units(boxes, setup.size, unit)
    shared_part = (setup.model.anatomy.local_share or 0) if kept_are_untouched else 0
    per_image = 1 if defence.scores_unmasked else shared_part
    return PassCost(per_image, float(kept.mean()) * (1 - shared_part))


class DefenceEvaluation(PatchEvaluation):
    """Base class for evaluations of a defended model. Settings such as `masks` are passed on to the defence."""

    if TYPE_CHECKING:  # each subclass declares this setting itself, since the order of settings decides the title
        fill: MaskFill

    # `resolve` sets these.
    _image: Size | None = PrivateAttr(None)
    _unit: MaskUnit = PrivateAttr(PIXELS)
    _cost: PassCost = PrivateAttr(PassCost())

    def defence_name(self) -> DefenceName:
        """Return the name of the defence that is evaluated: "certify" (double masking), "detect" or "smooth"."""
        return "certify"

    def options(self) -> DefenceOptions:
        """Collect those of the evaluation's settings that belong to its defence."""
        name = self.defence_name()
        settings = {key: getattr(self, key, None) for key in ("patch", *SETTINGS_OF[name])}
        given = {key: value for key, value in settings.items() if value is not None}
        return DefenceOptions.checked(defence=name, **given)

    def resolve(self, setup: ModelSetup) -> list[Self]:
        """Return a list of one copy of this evaluation, with the patch size and mask fill that apply to this model.

        The patch defaults to the sweep's, and is converted to pixels unless it may have any shape. A windowed ViT
        always gets the fill "drop". Raises `InputError` or `NotApplicable` if the model cannot be certified with these
        masks.
        """
        if setup.model.impurity is not None:
            raise purity.refusal(setup.model.impurity)
        fill: MaskFill = "drop" if setup.model.anatomy.windowed else self.fill
        unit = setup.model.anatomy.mask_unit(fill)
        options = self.model_copy(update={"patch": self.patch or setup.patch}).options().in_pixels(setup.size)
        resolved = self.model_copy(update={"patch": options.patch, "fill": fill})
        resolved._image = setup.size
        resolved._unit = unit
        try:
            resolved._cost = _pass_cost(resolved.build_defence(), setup, unit)
        except NothingRemains as reason:  # no error, since the same masks may suit the sweep's other models
            raise NotApplicable(str(reason)) from None
        return [resolved]

    def build_defence(self) -> Defence[Any]:
        """Return the defence, built for the model that `resolve` was given. It is cached, so calls are cheap."""
        assert self._image is not None, "the evaluation has not been resolved"
        return self.options().build(self._image, self._unit)

    def grid(self) -> Size | None:
        """Return the number of rows and columns of masks really used, which a small image can make fewer than asked.

        It is None before `resolve`, and for masks that do not form one grid.
        """
        if self._image is None:
            return None
        return self.options().grid(self._image, self._unit)

    def scorer(self, chunk: Chunk) -> ViewScorer:
        """Return the `ViewScorer` that runs the model on masked images, with this evaluation's fill and precision."""
        colour: Fill = "black" if self.defence_name() == "smooth" else "mean"
        return chunk.loaded.scorer(self.fill, self.precision, colour)

    def verdicts(self, chunk: Chunk, exhaustive: bool = False) -> list[Any]:
        """Certify each image of a batch, reusing any masked predictions that other evaluations have made for it."""
        key = (SharedAnswers, self.precision)
        # The cache is put back only on success. After an error, it may hold answers that have not passed their audit.
        shared = chunk.memo.pop(key, None) or SharedAnswers(len(chunk))
        verdicts = self.build_defence().certify(self.scorer(chunk), chunk.images, chunk.labels, exhaustive, shared)
        chunk.memo[key] = shared
        return verdicts

    def masked_images(self, chunk: Chunk, views: np.ndarray) -> torch.Tensor:
        """Return a batch's first images with some of the defence's masks painted on, for display.

        `views` gives one number per image, which selects a combination of masks. Masks that really drop tokens are
        painted in the fill colour too.
        """
        scorer = self.scorer(chunk)
        boxes = upload(self.build_defence().views.boxes_of(views), scorer.device)
        return blank(chunk.images[: len(views)], boxes, scorer.fill)

    def examples(self, chunk: Chunk) -> Arrays:
        """Make example pictures: a batch's first images, each under a different one of the defence's masks."""
        views = self.build_defence().first_views
        evenly_spaced = views[np.linspace(1, len(views), EXAMPLES).astype(int) - 1]
        return chunk.examples(self.masked_images(chunk, evenly_spaced[: len(chunk)]))

    def illustrate(self, chunk: Chunk) -> torch.Tensor:
        count = self.build_defence().views.count
        return self.masked_images(chunk, np.array([rng.integers(1, count) for rng in chunk.rngs("preview")]))

    @classmethod
    def declarations(cls) -> Declarations:
        return Declarations({"accuracy": ACCURACY}, column_groups=("masks", "patch"))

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

        `patches`, `shape` and `inference` are left out at their defaults, even if they vary in the sweep.
        """
        return super().label_parts(set(varying) - self.later_settings().keys())

    def passes(self, setup: ModelSetup) -> float:
        return self._cost.of(self.build_defence().most_views)

    def timing_key(self) -> Hashable:
        keys = ("fill", "masks", "patches", "shape", "band", "exhaustive")
        return self.precision, self.defence_name(), *(getattr(self, key, None) for key in keys)

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """Time the defence on a few images, and return the seconds per forward pass, to estimate a sweep's duration.

        Double masking normally stops at an image's first wrong prediction. The model is untrained when it is timed, so
        that early exit is turned off, and the result is scaled down by what it typically saves.
        """
        defence = self.build_defence()
        scorer = self.scorer(chunk)
        views_to_time = 16 * scorer.batch_size
        images = min(math.ceil(views_to_time / defence.most_views), len(chunk))
        sample = _sample_of_views(defence, views_to_time)

        def score_all_views() -> None:
            defence.certify(scorer, chunk.images[:images], chunk.labels[:images], exhaustive=True)

        def score_sample() -> None:
            for group in scorer.groups(chunk.images[:1], defence.views.boxes, reuse=False):
                group.score(np.zeros(len(sample), int), *defence.views.masks_of(sample).T)

        if defence.most_views <= MOST_TIMED_VIEWS:
            per_pass = seconds(score_all_views, scorer.device) / images / self._cost.of(defence.most_views)
        else:
            per_pass = seconds(score_sample, scorer.device) / self._cost.of(len(sample))
        if defence.exits_early and not getattr(self, "exhaustive", False):
            return per_pass * EARLY_EXIT_SHARE
        return per_pass


class MaskSettings(DefenceEvaluation):
    """Adds the settings `masks` and `fill` to an evaluation of a defence that uses a grid of masks."""

    masks: Masks = 6
    """The number of masks per side, so 6 gives a grid of 36."""
    fill: MaskFill = "mean"
    """The colour of a mask. With drop, a ViT's masked tokens are removed instead."""


class ThreatSettings(MaskSettings):
    """Adds the settings `patches` and `shape`, which say what the attacker may place, to an evaluation of a defence."""

    patches: Patches = added_later(1, old=1, description="How many patches the attacker may place.")
    shape: Shape = added_later(
        "given",
        old="given",
        description="given defends against the patch's own shape, and any against every rectangle of its area.",
    )


class InferenceSettings(ThreatSettings):
    """Adds the setting `inference`, which chooses how double masking predicts, to an evaluation of that defence."""

    inference: Inference = added_later(
        "majority",
        old="majority",
        description="How double masking predicts. challenger has the same certificate, and needs fewer forward passes.",
    )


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
        return self.defence_name() != "detect"

    def certified_defence(self) -> CertifiedDefence:
        settings = self.options().saved() | {"fill": self.fill}
        return CertifiedDefence(settings, "certified_accuracy", describe_promise(settings), self._cost)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {
            "undefended_accuracy": (rows["undefended"] == rows["label"]).where(rows["undefended"].notna()),
            "defended_accuracy": rows["defended"] == rows["label"],
            "certified_accuracy": rows["certified"],
        }
