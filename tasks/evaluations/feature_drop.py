"""The `feature_drop` evaluation: accuracy when random features inside the model are set to zero.

A site is a place where that can be done: the input of a transformer's block, or of a CNN's stage or final pooling.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import nn

from tasks.core.arrays import Arrays
from tasks.core.devices import true_float32, upload
from tasks.core.errors import InputError, NotApplicable
from tasks.core.registry import register
from tasks.core.settings import Count, Share
from tasks.evaluations.axes import DROP_AXIS
from tasks.evaluations.declarations import Axis, Declarations
from tasks.evaluations.draws import random_tiles
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.occlusion import Occlusion
from tasks.models.anatomy import Stages, stages_of
from tasks.models.setup import ModelSetup
from tasks.scoring.admission import is_stock
from tasks.scoring.fast_paths import agrees
from tasks.scoring.graph_tracer import operations

FEATURE_AXES = {"site": Axis("Site"), "drop": DROP_AXIS}


def drop_features(x: torch.Tensor, stages: Stages, rngs: list[np.random.Generator], share: float) -> torch.Tensor:
    """Zero all channels at a random share of the positions in a batch of features. Class tokens are spared."""
    shape = x.shape[2:] if stages.layout == "channels_first" else x.shape[1:-1]
    dropped = random_tiles(rngs, (1, math.prod(shape) - stages.prefix_tokens), share)[:, 0]
    flags = upload(np.pad(dropped, ((0, 0), (stages.prefix_tokens, 0))), x.device).view(-1, *shape)
    return x.masked_fill(flags.unsqueeze(1 if stages.layout == "channels_first" else -1), 0)


def _is_whole_model(stages: Stages, twin: nn.Module, model: nn.Module, image: torch.Tensor) -> bool:
    """Tell whether running a model's stages in turn is the same as its own forward pass.

    Equal outputs are not enough: a subclass may add an operation, such as a clamp, that this image does not trigger.
    """
    whole = partial(stages.run, start=0)
    same_operations = is_stock(model) or operations(whole, image) == operations(twin, image)
    return same_operations and agrees("stages", lambda: whole(image.clone()), model(image.clone()))


@register
class FeatureDrop(Occlusion):
    """Zero random features inside the model: a transformer's patch tokens, or positions of a CNN's feature map."""

    kind = "feature_drop"
    levels = {"drop": [0.25, 0.5, 0.75]}

    drop: Share
    """The share of the tokens or positions to set to zero."""
    site: Count | None = None
    """The block or stage whose input is dropped, from 1. Default: each of a CNN's, or a transformer's 1, 3 ... 11."""

    @classmethod
    def declarations(cls) -> Declarations:
        return replace(super().declarations(), axes=FEATURE_AXES)

    def resolve(self, setup: ModelSetup) -> list[Self]:
        sites = setup.model.anatomy.sites
        if not sites:
            raise NotApplicable("feature_drop knows ViT, DeiT, Swin, ResNet, RegNet and ConvNeXt")
        if self.site is None:
            default = range(1, sites + 1) if sites <= 5 else range(1, min(sites, 11) + 1, 2)
            return [self.model_copy(update={"site": site}) for site in default]
        if not 1 <= self.site <= sites:
            raise InputError(f"the model has no site {self.site}. Choose from 1 to {sites}.")
        return [self]

    def position(self) -> int:
        return self.site or 0

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        return chunk.images, {}

    def logits(self, chunk: Chunk, images: torch.Tensor, repeat: int) -> torch.Tensor:
        stages = self._stages(chunk)
        site = self.site or 0

        def run_from_cached_site(batch_size: int, half: bool) -> list[torch.Tensor]:
            # The chunk caches the features at the latest site only, and a later site continues from them.
            cached_site, batches = chunk.memo.get((self.kind, half), (math.inf, None))
            if cached_site > site:
                cached_site = 0
                batches = [images]
            batches = [stages.run(part, cached_site, site) for batch in batches for part in batch.split(batch_size)]
            chunk.memo[self.kind, half] = site, batches
            return [self.drop_and_finish(chunk, stages, batches, repeat)]

        return chunk.loaded.infer(self.precision, run_from_cached_site)[0]

    def drop_and_finish(self, chunk: Chunk, stages: Stages, batches: list[torch.Tensor], repeat: int) -> torch.Tensor:
        """Zero random features at the input of the chosen block or stage, run the rest, and return the logits.

        `batches` hold the features that the model has computed up to that point.
        """
        rngs = iter(chunk.rngs(self.kind, self.site, self.drop, repeat))
        dropped = (drop_features(batch, stages, [next(rngs) for _ in batch], self.drop) for batch in batches)
        return torch.cat([stages.run(batch, self.site or 0) for batch in dropped])

    def _stages(self, chunk: Chunk) -> Stages:
        """Split the model into stages, checking once per model that together they are its whole forward pass."""

        def checked() -> Stages:
            twin = chunk.loaded.open_model
            with torch.inference_mode(), true_float32():
                stages = stages_of(twin)
                if stages is None or not _is_whole_model(stages, twin, chunk.loaded.model, chunk.images[:1]):
                    raise InputError(
                        "this model's forward pass is not that of its timm family, so its sites are unknown."
                    )
            return stages

        return chunk.loaded.once("stages", checked)
