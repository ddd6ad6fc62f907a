"""Where the class token looks, for every block and head, averaged over the images."""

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
from tasks.evaluations.draws import CellDraw
from tasks.evaluations.feature_drop import FeatureDrop
from tasks.evaluations.loaded import Chunk
from tasks.evaluations.occlusion import Corners, Occlusion
from tasks.evaluations.salient_drop import Head, Regions
from tasks.models.anatomy import recorded_attention, stages_of
from tasks.models.model import Model, ModelInfo
from tasks.models.setup import ModelSetup


def require_class_token(setup: ModelSetup) -> None:
    if not setup.model.anatomy.heads:
        raise NotApplicable("the model has no class-token attention")


@register
class Attention(Evaluation):
    """Mean class-token attention, on the clean images or `under` an occlusion, which takes its usual settings."""

    kind = "attention"
    needs_labels = False

    under: Literal["patch_drop", "pixel_drop", "salient_drop", "feature_drop", "shuffle", "corner"] | None = None
    drop: Share | None = None
    grid: Sides | None = None
    offset: Count | None = None
    region: Regions | None = None
    saliency: str | None = None
    head: Head | None = None
    site: Count | None = None
    corner: Corners | None = None
    fill: Fill | None = None

    @model_validator(mode="after")
    def _condition_is_whole(self) -> Self:
        if self.under is None and (given := self._condition_settings()):
            raise ValueError(f"{next(iter(given))} belongs to an occlusion. Name one with under:.")
        try:
            self.condition()
        except ValidationError as error:
            raise ValueError(f"under {self.under}, {EVALUATIONS.find(self.under).explain(error.errors()[0])}") from None
        return self

    @classmethod
    def declarations(cls) -> Declarations:
        return replace(super().declarations(), answer="prediction")

    def _condition_settings(self) -> Columns:
        return self.model_dump(exclude={"under", "precision"}, exclude_none=True)

    def condition(self) -> Occlusion | None:
        return EVALUATIONS.find(self.under)(**self._condition_settings()) if self.under else None

    def resolve(self, setup: ModelSetup) -> list[Self]:
        require_class_token(setup)
        if (condition := self.condition()) is None:
            return [self]
        return [
            self.model_copy(update=c.model_dump(exclude={"repeats", "precision"})) for c in condition.resolve(setup)
        ]

    def is_random(self) -> bool:
        return bool((condition := self.condition()) and condition.is_random())

    def cell_draws_ahead(self, size: Size) -> Iterable[CellDraw]:
        return condition.cell_draws_ahead(size) if (condition := self.condition()) else ()

    def helpers(self, setup: ModelSetup) -> dict[str, Model]:
        return condition.helpers(setup) if (condition := self.condition()) else {}

    def check_helper(self, helper: ModelInfo) -> None:
        if condition := self.condition():
            condition.check_helper(helper)

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        model, condition = chunk.loaded.open_model, self.condition()
        images = condition.occlude(chunk, 0)[0] if condition else chunk.images
        blocks = len(model.blocks)  # type: ignore[arg-type]

        def attend(size: int, half: bool) -> list[torch.Tensor]:
            """The logits, and the attention [batches, blocks, heads, h, w] summed over each batch."""
            batches = images.split(size)
            with recorded_attention(model) as maps:
                if isinstance(condition, FeatureDrop) and (stages := stages_of(model)):
                    at_site = [stages.run(batch, 0, condition.site) for batch in batches]
                    early = len(maps) // len(batches)
                    logits = condition.finish(chunk, stages, at_site, 0)
                    order = [*range(early)] * len(batches) + [*range(early, blocks)] * len(batches)
                else:
                    logits, order = torch.cat([model(batch) for batch in batches]), [*range(blocks)] * len(batches)
            by_block = torch.stack([maps[number].sum(dim=0) for number in np.argsort(order, kind="stable")])
            return [logits, by_block.unflatten(0, (blocks, -1)).transpose(0, 1)]

        logits, by_batch = chunk.loaded.infer(self.precision, attend)
        total = by_batch.cpu().numpy().sum(axis=0, dtype=np.float64)
        sums = {"attention": total, "images": np.array(len(chunk))}
        none = np.full(len(chunk), bool(chunk.loaded.setup.cannot_classify))
        return Outcome({"prediction": pa.array(predictions(logits), mask=none)}, chunk.examples(images), sums)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return super().metrics(rows) if rows["prediction"].notna().all() else {}

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        mean = arrays["attention"] / arrays["images"]
        return super().files(arrays | {"attention": mean}) | {"attention.png": attention_grid(mean)}
