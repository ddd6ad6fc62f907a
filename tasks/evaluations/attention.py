"""The `attention` evaluation: where a ViT's class token looks in every block and head, averaged over the images."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import ValidationError, model_validator

from tasks.core.arrays import Arrays
from tasks.core.errors import NotApplicable
from tasks.core.pictures import attention_grid
from tasks.core.registry import EVALUATIONS, register
from tasks.core.settings import Count, Fill, Share, Sides
from tasks.core.sizes import Size
from tasks.core.values import Columns
from tasks.defences.answers import predictions
from tasks.evaluations.base import Evaluation, Outcome
from tasks.evaluations.declarations import Declarations
from tasks.evaluations.draws import TileDraw
from tasks.evaluations.feature_drop import FEATURE_AXES, FeatureDrop
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.occlusion import HEAT_MAP_AXES, Corners, Occlusion
from tasks.evaluations.salient_drop import Head, Regions
from tasks.models.anatomy import recorded_attention, stages_of
from tasks.models.model import Model, ModelInfo
from tasks.models.setup import ModelSetup


def require_class_token(setup: ModelSetup) -> None:
    """Raise `NotApplicable` unless the model is a transformer whose class token's attention can be recorded."""
    if not setup.model.anatomy.heads:
        raise NotApplicable("the model has no class-token attention")


@register
class Attention(Evaluation):
    """Map a ViT's mean class-token attention, on clean images or under an occlusion."""

    kind = "attention"
    needs_labels = False

    under: Literal["patch_drop", "pixel_drop", "salient_drop", "feature_drop", "shuffle", "corner"] | None = None
    """The occlusion to apply first, which takes its usual settings. Default: none."""
    drop: Share | None = None
    """The share to drop, under any of the four drop occlusions."""
    grid: Sides | None = None
    """The grid of tiles, under patch_drop or shuffle."""
    offset: Count | None = None
    """The mask's shift in pixels, under patch_drop."""
    region: Regions | None = None
    """The region to drop, under salient_drop."""
    saliency: str | None = None
    """The saliency model, under salient_drop."""
    head: Head | None = None
    """The saliency model's attention head, under salient_drop."""
    site: Count | None = None
    """The block whose input is dropped, under feature_drop."""
    corner: Corners | None = None
    """Where the shrunken image goes, under corner."""
    fill: Fill | None = None
    """The colour of what is blanked, under an occlusion that blanks pixels."""

    @model_validator(mode="after")
    def _check_occlusion_settings(self) -> Self:
        given = self._occlusion_settings()
        if self.under is None and given:
            raise ValueError(f"{next(iter(given))} belongs to an occlusion. Name one with under:.")
        try:
            self.occlusion()
        except ValidationError as error:
            raise ValueError(f"under {self.under}, {EVALUATIONS.find(self.under).explain(error.errors()[0])}") from None
        return self

    @classmethod
    def declarations(cls) -> Declarations:
        return replace(super().declarations(), axes=FEATURE_AXES, heat_map_axes=HEAT_MAP_AXES, answer="prediction")

    def _occlusion_settings(self) -> Columns:
        return self.model_dump(exclude={"under", "precision"}, exclude_none=True)

    def occlusion(self) -> Occlusion | None:
        """Build the occlusion that the setting `under` names, or return None for clean images."""
        return EVALUATIONS.find(self.under)(**self._occlusion_settings()) if self.under else None

    def resolve(self, setup: ModelSetup) -> list[Self]:
        require_class_token(setup)
        occlusion = self.occlusion()
        if occlusion is None:
            return [self]
        return [
            self.model_copy(update=resolved.model_dump(exclude={"repeats", "precision"}))
            for resolved in occlusion.resolve(setup)
        ]

    def is_random(self) -> bool:
        occlusion = self.occlusion()
        return occlusion is not None and occlusion.is_random()

    def cell_draws_ahead(self, size: Size) -> Iterable[TileDraw]:
        occlusion = self.occlusion()
        return occlusion.cell_draws_ahead(size) if occlusion else ()

    def auxiliary_models(self, setup: ModelSetup) -> dict[str, Model]:
        occlusion = self.occlusion()
        return occlusion.auxiliary_models(setup) if occlusion else {}

    def check_auxiliary_model(self, model: ModelInfo) -> None:
        occlusion = self.occlusion()
        if occlusion:
            occlusion.check_auxiliary_model(model)

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        model = chunk.loaded.open_model
        occlusion = self.occlusion()
        images = occlusion.occlude(chunk, 0)[0] if occlusion else chunk.images
        blocks = len(model.blocks)  # type: ignore[arg-type]

        def attend(batch_size: int, half: bool) -> list[torch.Tensor]:
            """Return the logits, and the attention [batches, blocks, heads, h, w] summed over each batch's images."""
            batches = images.split(batch_size)
            with recorded_attention(model) as maps:
                stages = stages_of(model) if isinstance(occlusion, FeatureDrop) else None
                if isinstance(occlusion, FeatureDrop) and stages:
                    # Every batch goes through the blocks before the site, and only then through the rest.
                    at_site = [stages.run(batch, 0, occlusion.site) for batch in batches]
                    before_site = len(maps) // len(batches)
                    logits = occlusion.drop_and_finish(chunk, stages, at_site, 0)
                    spans = [range(before_site), range(before_site, blocks)]
                else:
                    logits = torch.cat([model(batch) for batch in batches])
                    spans = [range(blocks)]
            block_of_map = [block for span in spans for _ in batches for block in span]
            by_block = torch.stack([maps[index].sum(dim=0) for index in np.argsort(block_of_map, kind="stable")])
            return [logits, by_block.unflatten(0, (blocks, -1)).transpose(0, 1)]

        logits, by_batch = chunk.loaded.infer(self.precision, attend)
        total = by_batch.cpu().numpy().sum(axis=0, dtype=np.float64)
        sums = {"attention": total, "images": np.array(len(chunk))}
        is_null = np.full(len(chunk), bool(chunk.loaded.setup.cannot_classify))
        return Outcome({"prediction": pa.array(predictions(logits), mask=is_null)}, chunk.examples(images), sums)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return super().metrics(rows) if rows["prediction"].notna().all() else {}

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        mean = arrays["attention"] / arrays["images"]
        return super().files(arrays | {"attention": mean}) | {"attention.png": attention_grid(mean)}
