"""Segmentation from a ViT's last-block attention alone."""

from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from tasks.core.arrays import Arrays
from tasks.core.errors import NotApplicable
from tasks.core.pictures import contact_sheet
from tasks.core.registry import register
from tasks.core.settings import Share
from tasks.defences.answers import predictions
from tasks.evaluations.attention import require_class_token
from tasks.evaluations.base import Evaluation, Outcome
from tasks.evaluations.declarations import EXAMPLE_ANSWERS, PERCENT, Declarations, Metric
from tasks.evaluations.loaded import EXAMPLES, Chunk
from tasks.evaluations.occlusion import cells_to_pixels
from tasks.evaluations.salient_drop import cells_holding
from tasks.models.anatomy import recorded_attention
from tasks.models.setup import ModelSetup

BACKGROUND, VOID = 0, 255


def best_head_jaccard(kept: np.ndarray, truth: np.ndarray) -> float | None:
    """The mean, over the classes in truth [H, W], of the best Jaccard index among the heads' kept [heads, H, W]."""
    counted = kept & (truth != VOID)
    scores = [
        ((counted & (truth == label)).sum(axis=(1, 2)) / (counted | (truth == label)).sum(axis=(1, 2))).max()
        for label in np.setdiff1d(truth, [BACKGROUND, VOID])
    ]
    return float(np.mean(scores)) if scores else None


@register
class Segment(Evaluation):
    """Keep each head's most attended cells; with PASCAL VOC ground truth, report the Jaccard index."""

    kind = "segment"
    needs_labels = False

    mass: Share = 0.9
    """The share of the attention mass to keep."""
    token: Literal["class", "distillation"] = "class"

    @classmethod
    def declarations(cls) -> Declarations:
        metrics = {"jaccard": Metric(unit=PERCENT, better="higher"), "area_kept": Metric(unit=PERCENT)}
        return Declarations(metrics, sheets={"segments.png": "head"})

    def resolve(self, setup: ModelSetup) -> list[Self]:
        require_class_token(setup)
        if self.token == "distillation" and not setup.model.anatomy.distilled:
            raise NotApplicable("the model has no distillation token")
        return [self]

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        model, token = chunk.loaded.open_model, int(self.token == "distillation")

        def attend(size: int, half: bool) -> list[torch.Tensor]:
            with recorded_attention(model, token, last_only=True) as maps:
                outputs = [model(batch) for batch in chunk.images.split(size)]
            return [torch.cat(maps), torch.cat(outputs)[:EXAMPLES]]

        attention, logits = chunk.loaded.infer(self.precision, attend)
        cells = cells_holding(attention.cpu().numpy(), self.mass)
        scores = []
        for key, kept in zip(chunk.keys, cells, strict=True):
            truth = chunk.loaded.images.segmentation(key)
            scores.append(None if truth is None else best_head_jaccard(cells_to_pixels(kept, chunk.size), truth))
        rows = {"jaccard": pa.array(scores, pa.float64()), "area_kept": cells.mean(axis=(1, 2, 3))}
        examples = chunk.examples(chunk.images) | {"segments": cells[:EXAMPLES]}
        return Outcome(rows, examples | ({EXAMPLE_ANSWERS: predictions(logits)} if chunk.loaded.setup.outputs else {}))

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {"jaccard": rows["jaccard"], "area_kept": rows["area_kept"]}

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        """The overlay has a row for each image: the image, then each head with what it does not keep faded out."""
        images = arrays["examples"][:, None]
        kept = cells_to_pixels(arrays["segments"], images.shape[-2:])[:, :, None]
        overlays = np.where(kept, images, images // 6 + 200).astype(np.uint8)
        return super().files(arrays) | {"segments.png": contact_sheet(np.concatenate([images, overlays], axis=1))}
