"""The `salient_drop` evaluation: accuracy without the parts of the image that a ViT attends to most, or least.

The attention comes from an auxiliary, self-supervised ViT. A tile is the square of the image under one of its tokens.
"""

from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import BeforeValidator, WithJsonSchema

from tasks.core.arrays import Arrays
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.registry import register
from tasks.evaluations.declarations import ACCURACY, PERCENT, Axis, Declarations, Metric
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.occlusion import Drop, blank_tiles, tile_of_each_pixel
from tasks.models.anatomy import recorded_attention
from tasks.models.model import Model, ModelInfo
from tasks.models.setup import ModelSetup
from tasks.scoring.twins import with_fast_layers


def _parse_head(value: Any) -> str:
    text = str(value).lower()
    if text != "mean" and not text.isdecimal():
        raise ValueError(f"{value} is neither a head's index, from 0, nor mean.")
    return text if text == "mean" else str(int(text))


Head = Annotated[str, BeforeValidator(_parse_head), WithJsonSchema({"type": ["string", "integer"]})]
Regions = Literal["foreground", "background"]


def tiles_holding(attention: np.ndarray, share: float, highest: bool = True) -> np.ndarray:
    """Return flags [..., h, w] for the most attended tiles that together hold `share` of an attention map's total.

    `attention` [..., h, w] holds the maps. If `highest` is false, the least attended tiles are taken instead.
    """
    flat = attention.reshape(*attention.shape[:-2], -1).astype(np.float64)
    order = np.argsort(-flat if highest else flat, axis=-1, kind="stable")
    ranked = np.take_along_axis(flat, order, axis=-1)
    held_before = ranked.cumsum(axis=-1) - ranked
    is_needed = (held_before < share * flat.sum(axis=-1, keepdims=True)) | (share == 1)
    flags = np.empty(flat.shape, bool)
    np.put_along_axis(flags, order, is_needed, axis=-1)
    return flags.reshape(attention.shape)


def _saliency(chunk: Chunk, name: str) -> np.ndarray:
    """Return the named saliency model's class-token attention [N, heads, h, w] in its last block.

    It is computed once per batch of images, and shared between all values of `drop` and all evaluated models.
    """
    loaded = chunk.loaded
    info = loaded.auxiliary_models[name]

    def compute() -> Arrays:
        model = loaded.once(name, lambda: with_fast_layers(info.build(0).to(loaded.device)))

        def attend(batch_size: int, half: bool) -> list[torch.Tensor]:
            assert info.preprocess is not None
            with recorded_attention(model, last_only=True) as maps:
                for pixels in chunk.pixels.split(batch_size):
                    model(info.preprocess.normalise(pixels))
            return maps

        return {"attention": torch.cat(loaded.infer("fp32", attend)).cpu().numpy()}

    if name not in chunk.memo:
        assert loaded.setup.data is not None
        geometry = chunk.preprocess.model_dump(exclude={"mean", "std", "channels"})
        key = ["saliency", info.identity_with_preprocessing(), geometry, loaded.setup.data.eval.fingerprint, chunk.keys]
        chunk.memo[name] = loaded.shared(key, compute)["attention"]
    return chunk.memo[name]


@register
class SalientDrop(Drop):
    """Measure accuracy with the most or least salient tiles blanked, up to a share of a saliency model's attention."""

    kind = "salient_drop"
    levels = Drop.levels | {"region": ["foreground", "background"]}

    region: Regions
    """foreground blanks the tiles that get the most attention, and background those that get the least."""
    saliency: str = "vit_small_patch16_224.dino"
    """The saliency model, as a timm name or a Hugging Face repository. It must be a ViT with a class token."""
    head: Head = "1"
    """The index of the saliency model's attention head, from 0, or mean for the average of all heads."""

    @classmethod
    def declarations(cls) -> Declarations:
        return Declarations(
            metrics={"accuracy": ACCURACY, "area_dropped": Metric(unit=PERCENT)},
            axes={"drop": Axis("Attention mass dropped", PERCENT)},
            answer="prediction",
        )

    def is_random(self) -> bool:
        return False

    def auxiliary_models(self, setup: ModelSetup) -> dict[str, Model]:
        return {self.saliency: Model(arch=self.saliency, image_size="{}x{}".format(*setup.size))}

    def check_auxiliary_model(self, model: ModelInfo) -> None:
        heads = model.anatomy.heads
        if not heads:
            raise InputError(f"the saliency model {self.saliency} is not a ViT with a class token. Choose one that is.")
        if self.head != "mean" and int(self.head) >= heads:
            raise InputError(f"{self.saliency} has no head {self.head}. Choose from 0 to {heads - 1}, or mean.")

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        attention = _saliency(chunk, self.saliency)
        attention = attention.mean(axis=1) if self.head == "mean" else attention[:, int(self.head)]
        tiles = tiles_holding(attention, self.drop, self.region == "foreground")
        heights, widths = (
            np.bincount(tile_of_each_pixel(side, count), minlength=count)
            for side, count in zip(chunk.size, tiles.shape[1:], strict=True)
        )
        area = (tiles * np.outer(heights, widths)).sum(axis=(1, 2)) / np.prod(chunk.size)
        return blank_tiles(chunk, upload(tiles, chunk.loaded.device), self.fill), {"area_dropped": area}

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return super().metrics(rows) | {"area_dropped": rows["area_dropped"]}
