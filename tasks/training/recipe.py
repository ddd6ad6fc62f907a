"""The training recipe. Its defaults are PatchCleanser's, since the Greedy Cutout appendix gives none."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tasks.core.errors import InputError
from tasks.core.settings import Count, MaskFill, Positive, Precision, Rate, Settings, added_later
from tasks.core.values import Columns, Identity
from tasks.data.augment import checked_augment
from tasks.training.base import Strategy
from tasks.training.freezing import checked_freeze

_MASKED_ONLY = ("epochs", "search", "fill", "ema", "unmasked_lr")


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
    """step divides the rate by 10 every step_epochs."""
    batch_norm: Literal["train", "frozen"] = "train"
    """frozen keeps the running statistics as they are."""
    search: Literal["live", "frozen"] = "live"
    """frozen searches once, when masking starts, and reuses the picks."""
    fill: MaskFill = "mean"
    """The colour of a mask. drop removes a ViT's masked tokens instead."""
    precision: Precision = "fp32"
    """mixed trains and searches in half precision."""
    augment: Annotated[str, BeforeValidator(checked_augment)] = added_later(
        "none", old="none", description="none, flip, crop_flip, or a timm policy such as rand-m9-mstd0.5."
    )
    warmup_epochs: Rate = added_later(0.0, old=0.0, description="The rate rises evenly over these, in each phase.")
    label_smoothing: Annotated[Rate, Field(lt=1)] = added_later(
        0.0, old=0.0, description="Of the training loss. A search's losses are not smoothed."
    )
    layer_decay: Annotated[Rate, Field(gt=0, le=1)] = added_later(
        1.0, old=1.0, description="Each layer's rate is the next one's times this."
    )
    ema: Annotated[Rate, Field(lt=1)] = added_later(
        0.0, old=0.0, description="The decay, like 0.99, of an average of the weights, which is then the result."
    )
    clip_grad: Rate = added_later(0.0, old=0.0, description="The gradients' largest norm. 0 is no limit.")
    freeze: Annotated[str, BeforeValidator(checked_freeze)] = added_later(
        "none", old="none", description="none, backbone (all but the head), or modules joined by commas."
    )
    unmasked_lr: Rate | None = added_later(None, old=None, description="The unmasked epochs' rate. Default: lr.")
    step_epochs: Positive = added_later(5, old=5, description="For the schedule step.")

    def check(self, strategy: Strategy) -> None:
        """Refuse what makes no sense together. This is for a cell's whole recipe, not for one entry's part of it."""
        if self.warmup_epochs and self.schedule == "one_cycle":
            raise InputError("one_cycle has a warm-up of its own. Remove warmup_epochs, or use schedule: cosine.")
        if self.warmup_epochs >= self.epochs:
            raise InputError(f"warmup_epochs ({self.warmup_epochs:g}) must be below epochs ({self.epochs}).")
        if self.freeze == "backbone" and self.layer_decay != 1:
            raise InputError("with freeze: backbone only the head learns, so layer_decay has no use. Remove one.")
        if self.augment == "none":
            return
        moved = f"augment: {self.augment} moves the image under them"
        if strategy.searches and self.search == "frozen":
            raise InputError(f"search: frozen reuses its picks, but {moved}. Use search: live, or augment: none.")
        if strategy.memory_size:
            raise InputError(f"it remembers an image's masks, but {moved}. Give it train: {{augment: none}}.")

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
            "step_epochs": self.schedule == "step",
            "unmasked_lr": self.unmasked_epochs > 0,
        }
        return {key: value for key, value in self.model_dump(mode="json").items() if used.get(key, True)}

    def used_identity(self, strategy: Strategy, has_batch_norm: bool) -> Identity:
        used = self.columns(strategy, has_batch_norm)
        return {key: value for key, value in self.identity().items() if key in used}

    def unmasked_identity(self, strategy: Strategy, has_batch_norm: bool) -> Identity:
        """What bears on the unmasked phase. A model that is to drop tokens takes another path, and rounds otherwise."""
        used = {k: v for k, v in self.used_identity(strategy, has_batch_norm).items() if k not in _MASKED_ONLY}
        return used | {"lr": self.rate(masked=False), "drops": self.drops(strategy)}

    def rate(self, masked: bool) -> float:
        assert self.lr is not None
        return self.lr if masked or self.unmasked_lr is None else self.unmasked_lr
