"""The training recipe. Its defaults are PatchCleanser's, since the Greedy Cutout appendix gives none."""

from typing import Literal

import torch
from torch.optim import lr_scheduler

from tasks.core.settings import Count, MaskFill, Positive, Precision, Rate, Settings
from tasks.core.values import Columns
from tasks.training.base import Strategy


class Recipe(Settings):
    epochs: Positive = 10
    """Epochs with the strategy's masks."""
    unmasked_epochs: Count = 0
    """Epochs without masks before those, with an optimiser and a schedule of their own."""
    batch_size: Positive = 64
    """Images a step, over all replicas."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Rate | None = None
    """The learning rate. Default: 0.001, or 0.01 for ResNetV2."""
    momentum: Rate = 0.9
    """For sgd."""
    weight_decay: Rate = 0.0
    schedule: Literal["step", "cosine", "one_cycle"] = "step"
    """step divides the rate by 10 every 5 epochs."""
    batch_norm: Literal["train", "frozen"] = "train"
    """frozen keeps the running statistics as they are."""
    search: Literal["live", "frozen"] = "live"
    """frozen searches once, when masking starts, and reuses the picks."""
    fill: MaskFill = "mean"
    """The colour of a mask. drop removes a ViT's masked tokens instead."""
    precision: Precision = "fp32"
    """mixed trains and searches in half precision."""

    def for_architecture(self, arch: str) -> "Recipe":
        default = 0.01 if arch.startswith("resnetv2") else 0.001
        return self if self.lr is not None else self.model_copy(update={"lr": default})

    def with_fill_for(self, strategy: Strategy, windowed: bool) -> "Recipe":
        """A windowed model always drops, and a band is always on black."""
        if windowed or (strategy.paints_black and self.fill != "drop"):
            return self.model_copy(update={"fill": "drop" if windowed else "black"})
        return self

    def colour(self, strategy: Strategy) -> MaskFill:
        """Of the masked pixels that the model sees."""
        return "black" if strategy.paints_black else self.fill

    def drops(self, strategy: Strategy) -> bool:
        return self.fill == "drop" and strategy.masks_images

    def columns(self, strategy: Strategy, has_batch_norm: bool) -> Columns:
        """The settings that bear on this training's result."""
        used = {
            "momentum": self.optimizer == "sgd",
            "batch_norm": has_batch_norm,
            "search": strategy.searches,
            "fill": strategy.masks_images,
        }
        return {key: value for key, value in self.model_dump(mode="json").items() if used.get(key, True)}

    def optimizer_for(
        self, parameters: list[torch.nn.Parameter], epochs: int, steps_an_epoch: int
    ) -> tuple[torch.optim.Optimizer, lr_scheduler.LRScheduler]:
        """A fresh optimiser for one phase, and its schedule, which advances once a step."""
        assert self.lr is not None
        optimizer: torch.optim.Optimizer
        if self.optimizer == "sgd":
            optimizer = torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay)
        else:
            optimizer = torch.optim.AdamW(parameters, self.lr, weight_decay=self.weight_decay, foreach=True)
        steps = epochs * steps_an_epoch
        if self.schedule == "step":
            return optimizer, lr_scheduler.StepLR(optimizer, 5 * steps_an_epoch, 0.1)
        if self.schedule == "cosine":
            return optimizer, lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps, cycle_momentum=False)
