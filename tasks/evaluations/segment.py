"""The `segment` evaluation: how well a ViT's last-block attention alone outlines the objects in an image.

A tile is the square of the image under one token.
"""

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
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.occlusion import tiles_to_pixels
from tasks.evaluations.salient_drop import tiles_holding
from tasks.models.anatomy import recorded_attention
from tasks.models.setup import ModelSetup

# The two values in a PASCAL VOC class mask that are not objects. Void pixels are ignored.
BACKGROUND = 0
VOID = 255


def best_head_jaccard(kept: np.ndarray, truth: np.ndarray) -> float | None:
    """Measure how well a ViT's attention heads segment an image, by the Jaccard index (intersection over union).

    `kept` [heads, H, W] flags the pixels that each head selects, and `truth` [H, W] gives each pixel's true class. Each
    object class is scored by its best head. Return the mean over those classes, or None if there are none.
    """
    counted = kept & (truth != VOID)
    scores = []
    for label in np.setdiff1d(truth, [BACKGROUND, VOID]):
        in_class = truth == label
        intersection = (counted & in_class).sum(axis=(1, 2))
        union = (counted | in_class).sum(axis=(1, 2))
        scores.append((intersection / union).max())
    return float(np.mean(scores)) if scores else None


@register
class Segment(Evaluation):
    """Segment images by a ViT's attention; with PASCAL VOC ground truth, report the Jaccard index."""

    kind = "segment"
    needs_labels = False

    mass: Share = 0.9
    """Each head keeps its most attended tiles, until they hold this share of its attention."""
    token: Literal["class", "distillation"] = "class"
    """The token whose attention is used. Only a distilled DeiT has a distillation token."""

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
        model = chunk.loaded.open_model
        token = 1 if self.token == "distillation" else 0

        def attend(batch_size: int, half: bool) -> list[torch.Tensor]:
            with recorded_attention(model, token, last_only=True) as maps:
                outputs = [model(batch) for batch in chunk.images.split(batch_size)]
            return [torch.cat(maps), torch.cat(outputs)[:EXAMPLES]]

        attention, logits = chunk.loaded.infer(self.precision, attend)
        tiles = tiles_holding(attention.cpu().numpy(), self.mass)
        scores = []
        for key, kept in zip(chunk.keys, tiles, strict=True):
            truth = chunk.loaded.images.segmentation(key)
            scores.append(None if truth is None else best_head_jaccard(tiles_to_pixels(kept, chunk.size), truth))
        rows = {"jaccard": pa.array(scores, pa.float64()), "area_kept": tiles.mean(axis=(1, 2, 3))}
        examples = chunk.examples(chunk.images) | {"segments": tiles[:EXAMPLES]}
        if chunk.loaded.setup.outputs:
            examples[EXAMPLE_ANSWERS] = predictions(logits)
        return Outcome(rows, examples)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {"jaccard": rows["jaccard"], "area_kept": rows["area_kept"]}

    def files(self, arrays: Arrays) -> dict[str, bytes]:
        """Add segments.png to the files. Each row shows an image, then the pixels that each attention head picks."""
        images = arrays["examples"][:, None]
        kept = tiles_to_pixels(arrays["segments"], images.shape[-2:])[:, :, None]
        overlays = np.where(kept, images, images // 6 + 200).astype(np.uint8)
        return super().files(arrays) | {"segments.png": contact_sheet(np.concatenate([images, overlays], axis=1))}
