"""Zero random positions of a feature map or token sequence inside the model."""

import math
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
from tasks.evaluations.draws import random_cells
from tasks.evaluations.loaded import Chunk
from tasks.evaluations.occlusion import Occlusion
from tasks.models.anatomy import Stages, stages_of
from tasks.models.setup import ModelSetup
from tasks.scoring.admission import is_stock
from tasks.scoring.fast_paths import agrees
from tasks.scoring.tracing import operations


def drop_features(x: torch.Tensor, stages: Stages, rngs: list[np.random.Generator], share: float) -> torch.Tensor:
    """Zero all channels at a share of the positions. Prefix tokens are not positions."""
    shape = x.shape[2:] if stages.layout == "channels_first" else x.shape[1:-1]
    dropped = random_cells(rngs, (1, math.prod(shape) - stages.prefix_tokens), share)[:, 0]
    flags = upload(np.pad(dropped, ((0, 0), (stages.prefix_tokens, 0))), x.device).view(-1, *shape)
    return x.masked_fill(flags.unsqueeze(1 if stages.layout == "channels_first" else -1), 0)


def _is_whole_model(stages: Stages, twin: nn.Module, model: nn.Module, image: torch.Tensor) -> bool:
    """A subclass may do more than its stages, such as a clamp that this image does not reach."""
    whole = partial(stages.run, start=0)
    same_steps = is_stock(model) or operations(whole, image) == operations(twin, image)
    return same_steps and agrees("stages", lambda: whole(image.clone()), model(image.clone()))


@register
class FeatureDrop(Occlusion):
    """Zero random patch tokens entering a block, or positions entering a CNN's stage or final pooling."""

    kind = "feature_drop"
    levels = {"drop": [0.25, 0.5, 0.75]}

    drop: Share
    """The share of the positions to zero."""
    site: Count | None = None
    """Counted from 1. Default: all of a CNN's sites, or a transformer's blocks 1, 3 ... 11."""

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
        stages, site = self._stages(chunk), self.site or 0

        def from_the_last_site(size: int, half: bool) -> list[torch.Tensor]:
            # Only the latest site's input is kept, and a later site goes on from it.
            reached, batches = chunk.memo.get((self.kind, half), (math.inf, None))
            if reached > site:
                reached, batches = 0, [images]
            batches = [stages.run(part, reached, site) for batch in batches for part in batch.split(size)]
            chunk.memo[self.kind, half] = site, batches
            return [self.finish(chunk, stages, batches, repeat)]

        return chunk.loaded.infer(self.precision, from_the_last_site)[0]

    def finish(self, chunk: Chunk, stages: Stages, batches: list[torch.Tensor], repeat: int) -> torch.Tensor:
        """The logits, from the chunk's values at the site."""
        rngs = iter(chunk.rngs(self.kind, self.site, self.drop, repeat))
        dropped = (drop_features(x, stages, [next(rngs) for _ in x], self.drop) for x in batches)
        return torch.cat([stages.run(x, self.site or 0) for x in dropped])

    def _stages(self, chunk: Chunk) -> Stages:
        def checked() -> Stages:
            model, image = chunk.loaded.open_model, chunk.images[:1]
            with torch.inference_mode(), true_float32():
                if (stages := stages_of(model)) is None or not _is_whole_model(
                    stages, model, chunk.loaded.model, image
                ):
                    raise InputError(
                        "this model's forward pass is not that of its timm family, so its sites are unknown."
                    )
            return stages

        return chunk.loaded.once("stages", checked)
