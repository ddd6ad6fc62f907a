"""PatchCleanser certification as an evaluation."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import PrivateAttr

from tasks.core.arrays import Arrays
from tasks.core.boxes import blank
from tasks.core.devices import upload
from tasks.core.registry import register
from tasks.core.settings import Fill, Masks, pixels
from tasks.core.sizes import Size
from tasks.core.values import Columns, DefenceSettings
from tasks.defences.double_masking import Certificate, certify
from tasks.defences.mask_sets import MaskSet, covering_set
from tasks.evaluations.base import Outcome, PatchEvaluation
from tasks.evaluations.declarations import ACCURACY, CertifiedDefence, Declarations, MaskMap
from tasks.evaluations.loaded import EXAMPLES, Chunk
from tasks.models import purity
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds


class Defence(PatchEvaluation):
    """An evaluation of the model behind double masking."""

    masks: Masks = 6
    """Masks a side."""
    fill: Fill = "mean"
    """The colour of a mask."""

    _shape: Size | None = PrivateAttr(None)
    """The masks really used, down and across. A small image can yield fewer than were asked for."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        if setup.model.impurity is not None:
            raise purity.refusal(setup.model.impurity)
        (resolved,) = super().resolve(setup)
        resolved._shape = resolved.mask_set(setup.size).shape
        return [resolved]

    @classmethod
    def declarations(cls) -> Declarations:
        return Declarations({"accuracy": ACCURACY}, column_groups=("masks", "patch"))

    def columns(self) -> Columns:
        return super().columns() | dict(zip(("mask_rows", "mask_columns"), self._shape or (), strict=False))

    def title_settings(self) -> Columns:
        settings = super().title_settings()
        if self._shape in (None, (self.masks, self.masks)):
            return settings
        return settings | {"masks": "{}x{}".format(*self._shape or ()), "asked": self.masks}

    def mask_set(self, image: Size) -> MaskSet:
        return covering_set(image, self.patch_size, self.masks)

    def illustrate(self, chunk: Chunk) -> torch.Tensor:
        masks, device = self.mask_set(chunk.size), chunk.loaded.device
        pairs = np.array([rng.integers(len(masks), size=2) for rng in chunk.rngs("preview")])
        return blank(
            chunk.images, upload(masks.boxes[pairs], device), upload(chunk.preprocess.fill_value(self.fill), device)
        )

    def timing_key(self) -> Hashable:
        return self.precision, self.masks, getattr(self, "exhaustive", False)

    def seconds_a_pass(self, chunk: Chunk) -> float:
        """An untrained model would exit early on every image, so this times whole tables, and takes half."""
        masks, scorer = self.mask_set(chunk.size), chunk.loaded.scorer(self.fill, self.precision)
        count = min(-(-16 * scorer.batch_size // masks.pairs), len(chunk))
        elapsed = seconds(
            lambda: certify(scorer, chunk.images[:count], chunk.labels[:count], masks, True), scorer.device
        )
        return elapsed / count / masks.pairs * (1 if getattr(self, "exhaustive", False) else 0.55)


class Certifying(Defence):
    """An evaluation whose rows hold certificates."""

    @classmethod
    def declarations(cls) -> Declarations:
        names = ("certified_accuracy", "defended_accuracy", "undefended_accuracy")
        return replace(super().declarations(), metrics=dict.fromkeys(names, ACCURACY), against_cost=True)

    def certified_defence(self) -> CertifiedDefence:
        settings = DefenceSettings(patch=pixels(self.patch_size), masks=self.masks, fill=self.fill)
        return CertifiedDefence(settings, "certified_accuracy")

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {
            "undefended_accuracy": rows["undefended"] == rows["label"],
            "defended_accuracy": rows["defended"] == rows["label"],
            "certified_accuracy": rows["certified"],
        }


def certificate_columns(certificates: list[Certificate]) -> dict[str, pa.Array]:
    integers = pa.list_(pa.int32())
    return {
        "undefended": pa.array([c.undefended for c in certificates], pa.int64()),
        "defended": pa.array([c.defended for c in certificates], pa.int64()),
        "certified": pa.array([c.certified for c in certificates], pa.bool_()),
        "one_mask": pa.array([c.one_mask for c in certificates], integers),
        "failing_pair": pa.array([c.failing_pair for c in certificates], integers),
        "passes": pa.array([c.passes for c in certificates], pa.int64()),
    }


@register
class Certify(Certifying):
    """Double masking: undefended, defended and certified accuracy against one patch."""

    kind = "certify"

    exhaustive: bool = False
    """Score every pair, for maps of where certificates fail."""

    @classmethod
    def declarations(cls) -> Declarations:
        """Early exit would bias a map of pairs, so without `exhaustive` it is of one-mask views."""
        captions = {
            "wrong_pairs": "the share of wrong predictions over all pairs that hold the mask at each position",
            "wrong_masks": "the share of images misclassified under the one mask at each position (exhaustive: true "
            "maps pairs)",
        }
        maps = (MaskMap(array, "Where certificates fail", text, "Wrong views") for array, text in captions.items())
        return replace(super().declarations(), mask_maps=tuple(maps))

    def is_random(self) -> bool:
        return False

    def passes(self, setup: ModelSetup) -> float:
        return self.mask_set(setup.size).pairs + 1

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        masks, scorer = self.mask_set(chunk.size), chunk.loaded.scorer(self.fill, self.precision)
        certificates = certify(scorer, chunk.images, chunk.labels, masks, self.exhaustive)
        tables = np.array([certificate.table for certificate in certificates])
        wrong = tables != chunk.labels[:, None, None]
        sums = {"wrong_masks": wrong.diagonal(axis1=1, axis2=2).sum(axis=0).reshape(masks.shape)}
        counts = pa.nulls(len(chunk), pa.int64())
        if self.exhaustive:
            counts = pa.array(np.triu(wrong).sum(axis=(1, 2)))
            sums["wrong_pairs"] = wrong.sum(axis=0).reshape(*masks.shape, *masks.shape)
        pairs = [c.failing_pair or (0, len(masks) - 1) for c in certificates[:EXAMPLES]]
        views = blank(chunk.images[:EXAMPLES], upload(masks.boxes[np.array(pairs)], scorer.device), scorer.fill)
        return Outcome(certificate_columns(certificates) | {"wrong_views": counts}, chunk.examples(views), sums)
