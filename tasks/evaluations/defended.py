"""What the evaluations of a model behind a defence have in common."""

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
from tasks.core.settings import MaskFill, Masks, added_later, patch_area
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Columns
from tasks.defences.answers import SharedAnswers
from tasks.defences.base import Defence
from tasks.defences.options import SETTINGS_OF, DefenceName, DefenceOptions, Inference, Patches, Shape
from tasks.defences.views import NothingRemains
from tasks.evaluations.base import PatchEvaluation
from tasks.evaluations.declarations import ACCURACY, CertifiedDefence, Declarations, PassCost, TitlePart
from tasks.evaluations.loaded import EXAMPLES, Chunk
from tasks.models import purity
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds
from tasks.scoring.scorer import ViewScorer

MOST_TIMED_VIEWS = 1000  # of one image
EARLY_EXIT_SHARE = 0.55  # of the views, if half of the images certify


def _spread(defence: Defence[Any], count: int) -> np.ndarray:
    """Some of its masked views, evenly spaced."""
    views = defence.first_views if defence.most_views == len(defence.first_views) else np.arange(1, defence.views.count)
    return views[np.unique(np.linspace(0, len(views) - 1, count).astype(int))]


def _cost(defence: Defence[Any], setup: ModelSetup, unit: MaskUnit) -> PassCost:
    if unit == PIXELS:
        return PassCost(int(defence.scores_unmasked))
    kept, shared = remaining_units(defence.views.boxes_of(_spread(defence, 1000)), setup.size, unit)
    local = (setup.model.anatomy.local_share or 0) * shared
    return PassCost(1 if defence.scores_unmasked else local, float(kept.mean()) * (1 - local))


class DefenceEvaluation(PatchEvaluation):
    """Its settings that a defence has too are that defence's."""

    if TYPE_CHECKING:  # each subclass declares it, in the place that its title has it
        fill: MaskFill

    _image: Size | None = PrivateAttr(None)
    _unit: MaskUnit = PrivateAttr(PIXELS)
    _cost: PassCost = PrivateAttr(PassCost())

    def defence_name(self) -> DefenceName:
        return "certify"

    def options(self) -> DefenceOptions:
        own = {key: getattr(self, key, None) for key in ("patch", *SETTINGS_OF[self.defence_name()])}
        return DefenceOptions.checked(defence=self.defence_name(), **{k: v for k, v in own.items() if v is not None})

    def resolve(self, setup: ModelSetup) -> list[Self]:
        if setup.model.impurity is not None:
            raise purity.refusal(setup.model.impurity)
        fill: MaskFill = "drop" if setup.model.anatomy.windowed else self.fill
        unit = setup.model.anatomy.mask_unit(fill)
        options = self.model_copy(update={"patch": self.patch or setup.patch}).options().in_pixels(setup.size)
        resolved = self.model_copy(update={"patch": options.patch, "fill": fill})
        resolved._image, resolved._unit = setup.size, unit
        try:
            resolved._cost = _cost(resolved.built(), setup, unit)
        except NothingRemains as reason:  # the same masks may suit the grid's other models
            raise NotApplicable(str(reason)) from None
        return [resolved]

    def built(self) -> Defence[Any]:
        assert self._image is not None, "it has not been resolved"
        return self.options().build(self._image, self._unit)

    def grid(self) -> Size | None:
        """The masks really used, down and across. A small image can yield fewer than were asked for."""
        return self._image and self.options().grid(self._image, self._unit)

    def scorer(self, chunk: Chunk) -> ViewScorer:
        return chunk.loaded.scorer(self.fill, self.precision, "black" if self.defence_name() == "smooth" else "mean")

    def verdicts(self, chunk: Chunk, exhaustive: bool = False) -> list[Any]:
        """No view is scored that another of the cell's evaluations has scored."""
        key = SharedAnswers, self.precision
        shared = chunk.memo.pop(key, None) or SharedAnswers(len(chunk))
        verdicts = self.built().certify(self.scorer(chunk), chunk.images, chunk.labels, exhaustive, shared)
        chunk.memo[key] = shared  # only now, for after an error some of its answers have passed no audit
        return verdicts

    def painted(self, chunk: Chunk, views: np.ndarray) -> torch.Tensor:
        """The first images, each under its view. What is dropped is shown filled."""
        scorer = self.scorer(chunk)
        return blank(chunk.images[: len(views)], upload(self.built().views.boxes_of(views), scorer.device), scorer.fill)

    def examples(self, chunk: Chunk) -> Arrays:
        views = self.built().first_views
        return chunk.examples(
            self.painted(chunk, views[np.linspace(1, len(views), EXAMPLES).astype(int) - 1][: len(chunk)])
        )

    def illustrate(self, chunk: Chunk) -> torch.Tensor:
        count = self.built().views.count
        return self.painted(chunk, np.array([rng.integers(1, count) for rng in chunk.rngs("preview")]))

    @classmethod
    def declarations(cls) -> Declarations:
        return Declarations({"accuracy": ACCURACY}, column_groups=("masks", "patch"))

    def columns(self) -> Columns:
        columns = super().columns() | dict(zip(("mask_rows", "mask_columns"), self.grid() or (), strict=False))
        if self._image and self.patch and columns.get("shape") == "any":
            columns["patch_area"] = patch_area(self.patch, self._image)
        return columns

    def title_settings(self) -> Columns:
        settings, grid = super().title_settings(), self.grid()
        if grid is None or grid == (settings["masks"],) * 2:
            return settings
        return settings | {"masks": "{}x{}".format(*grid), "asked": settings["masks"]}

    def label_parts(self, varying: Collection[str]) -> list[TitlePart]:
        """One patch of the given shape, and double masking's usual rule, go without saying."""
        return super().label_parts(set(varying) - self.later_settings().keys())

    def passes(self, setup: ModelSetup) -> float:
        return self._cost.of(self.built().most_views)

    def timing_key(self) -> Hashable:
        keys = ("fill", "masks", "patches", "shape", "band", "exhaustive")
        return self.precision, self.defence_name(), *(getattr(self, key, None) for key in keys)

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """An untrained model would exit early on every image, so this times all of a few images' views."""
        defence, scorer = self.built(), self.scorer(chunk)
        count = min(-(-16 * scorer.batch_size // defence.most_views), len(chunk))
        views = _spread(defence, 16 * scorer.batch_size)

        def in_full() -> None:
            defence.certify(scorer, chunk.images[:count], chunk.labels[:count], True)

        def in_part() -> None:
            for group in scorer.groups(chunk.images[:1], defence.views.boxes, reuse=False):
                group.score(np.zeros(len(views), int), *defence.views.masks_of(views).T)

        if defence.most_views <= MOST_TIMED_VIEWS:
            a_pass = seconds(in_full, scorer.device) / count / self._cost.of(defence.most_views)
        else:
            a_pass = seconds(in_part, scorer.device) / self._cost.of(len(views))
        return a_pass * (EARLY_EXIT_SHARE if defence.exits_early and not getattr(self, "exhaustive", False) else 1)


class WithMasks(DefenceEvaluation):
    masks: Masks = 6
    """Masks a side."""
    fill: MaskFill = "mean"
    """The colour of a mask. drop removes a ViT's masked tokens instead."""


class WithThreats(WithMasks):
    patches: Patches = added_later(1, old=1, description="How many patches the attacker may place.")
    shape: Shape = added_later("given", old="given", description="any covers every rectangle of the patch's area.")


class WithInference(WithThreats):
    inference: Inference = added_later(
        "majority", old="majority", description="challenger has the same certificate, and predicts from fewer views."
    )


class Certifying(DefenceEvaluation):
    """An evaluation whose rows hold certificates."""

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
        options = self.options()
        return CertifiedDefence(
            options.saved() | {"fill": self.fill}, "certified_accuracy", options.promise(), self._cost
        )

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {
            "undefended_accuracy": (rows["undefended"] == rows["label"]).where(rows["undefended"].notna()),
            "defended_accuracy": rows["defended"] == rows["label"],
            "certified_accuracy": rows["certified"],
        }
