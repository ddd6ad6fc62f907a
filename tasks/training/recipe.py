"""The training recipe: a sweep file's `train` settings.

The defaults are PatchCleanser's, since the appendix of the Greedy Cutout paper gives none.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from tasks.core.errors import InputError
from tasks.core.settings import Budget, Count, MaskFill, Positive, Precision, Rate, Settings, added_later
from tasks.core.values import Columns, Identity
from tasks.data.augmentation import parse_augment
from tasks.training.base import Strategy
from tasks.training.frozen_layers import checked_freeze
from tasks.training.losses import Objective

_MASKED_ONLY = ("epochs", "passes", "search", "fill", "ema", "unmasked_lr", "margin")
DEFAULT_STEP_EPOCHS = 5


class Recipe(Settings):
    """How a model is trained: the epochs, the optimiser, the learning-rate schedule and the regularisation."""

    epochs: Positive = 10
    """The number of epochs with the strategy's masks."""
    unmasked_epochs: Count = 0
    """The number of epochs without masks that come first, with an optimiser and a schedule of their own."""
    batch_size: Positive = 64
    """The number of images per optimiser step, over all replicas together."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Rate | None = None
    """The learning rate. Default: 0.001, or 0.01 for ResNetV2."""
    momentum: Rate = 0.9
    """The momentum of the sgd optimiser."""
    weight_decay: Rate = 0.0
    schedule: Literal["step", "cosine", "one_cycle"] = "step"
    """How the learning rate changes. step divides it by 10 every step_epochs."""
    batch_norm: Literal["train", "frozen"] = "train"
    """Whether batch norm layers update their running statistics (train) or keep them as they are (frozen)."""
    search: Literal["live", "frozen"] = "live"
    """When masks are searched for: in every epoch (live), or once when masking starts and then reused (frozen)."""
    fill: MaskFill = "mean"
    """The colour of masked pixels, or drop to remove a ViT's masked tokens instead."""
    precision: Precision = "fp32"
    """The arithmetic for training and for the mask search. mixed uses half precision."""
    augment: Annotated[str, BeforeValidator(parse_augment)] = added_later(
        "none",
        old="none",
        description="Data augmentation: none, flip, crop_flip, or a timm policy such as rand-m9-mstd0.5.",
    )
    warmup_epochs: Rate = added_later(
        0.0, old=0.0, description="The epochs over which the learning rate rises linearly, at the start of each phase."
    )
    label_smoothing: Annotated[Rate, Field(lt=1)] = added_later(
        0.0, old=0.0, description="Label smoothing for the training loss. The mask search does not use it."
    )
    layer_decay: Annotated[Rate, Field(gt=0, le=1)] = added_later(
        1.0, old=1.0, description="Each layer's learning rate is the next layer's multiplied by this."
    )
    ema: Annotated[Rate, Field(lt=1)] = added_later(
        0.0, old=0.0, description="The decay, like 0.99, of a moving average of the weights that becomes the model."
    )
    clip_grad: Rate = added_later(0.0, old=0.0, description="Clip the gradients to this norm. 0 means no clipping.")
    freeze: Annotated[str, BeforeValidator(checked_freeze)] = added_later(
        "none",
        old="none",
        description="What does not learn: none, backbone (all but the head), or modules joined by commas.",
    )
    unmasked_lr: Rate | None = added_later(
        None, old=None, description="The learning rate of the unmasked epochs. Default: lr."
    )
    step_epochs: Positive | None = added_later(
        DEFAULT_STEP_EPOCHS,
        old=DEFAULT_STEP_EPOCHS,
        description="With schedule: step, the epochs between drops of the learning rate. null, the default with "
        "passes, is one drop halfway through the masked epochs.",
    )
    passes: Budget | None = added_later(
        None,
        old=None,
        description="A budget in place of epochs: the forward passes of the search and of training, over all images. "
        "A pass with its backward pass counts as 3.",
    )
    margin: Rate = added_later(
        0.0, old=0.0, description="Subtract this from the true class's logit in the loss of the epochs with masks."
    )
    drop_path: Annotated[Rate, Field(lt=1)] | None = added_later(
        None,
        old=None,
        description="The chance of skipping the last residual block, and less for earlier ones. Default: the model's.",
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_halfway_through_budget(cls, values: Any) -> Any:
        """A drop every five epochs would leave a strategy with cheap epochs no learning rate for most of its budget."""
        has_budget = isinstance(values, dict) and values.get("passes") is not None
        return {"step_epochs": None} | values if has_budget else values

    @classmethod
    def column_for_strategy(cls, setting: str) -> str:
        """Return the name that a strategy's own setting has beside the recipe's, in labels and in result columns."""
        is_taken = setting in (*cls.model_fields, "patch", "patch_h", "patch_w")
        return f"strategy_{setting}" if is_taken else setting

    def check(self, strategy: Strategy) -> None:
        """Refuse training settings that contradict each other or the strategy.

        Call this on the final recipe, once the sweep's, the model's and the strategy's `train` settings are merged.
        """
        if self.warmup_epochs and self.schedule == "one_cycle":
            raise InputError("one_cycle has a warm-up of its own. Remove warmup_epochs, or use schedule: cosine.")
        if self.passes is None and self.warmup_epochs >= self.epochs:
            raise InputError(f"warmup_epochs ({self.warmup_epochs:g}) must be below epochs ({self.epochs}).")
        if self.freeze == "backbone" and self.layer_decay != 1:
            raise InputError("with freeze: backbone only the head learns, so layer_decay has no use. Remove one.")
        if self.augment == "none":
            return
        moved = f"augment: {self.augment} moves the image under them"
        if strategy.searches and self.search == "frozen":
            raise InputError(f"search: frozen reuses its masks, but {moved}. Use search: live, or augment: none.")
        if strategy.memory_size:
            raise InputError(
                f"{strategy.kind} remembers each image's masks, but {moved}. Give it train: {{augment: none}}."
            )

    def for_architecture(self, arch: str) -> "Recipe":
        """Return the recipe with the architecture's default learning rate filled in, unless `lr` is already set."""
        default = 0.01 if arch.startswith("resnetv2") else 0.001
        return self if self.lr is not None else self.model_copy(update={"lr": default})

    def with_fill_for(self, strategy: Strategy, windowed: bool) -> "Recipe":
        """Return the recipe with the `fill` that really applies to this model and strategy.

        A windowed ViT always drops masked tokens, and some strategies always mask with black.
        """
        if windowed:
            return self.model_copy(update={"fill": "drop"})
        if strategy.paints_black and self.fill != "drop":
            return self.model_copy(update={"fill": "black"})
        return self

    def colour(self, strategy: Strategy) -> MaskFill:
        """Return the fill for masked pixels under this strategy: black if the strategy demands it, else `fill`."""
        return "black" if strategy.paints_black else self.fill

    def drops(self, strategy: Strategy) -> bool:
        """Return whether training with this strategy removes masked tokens instead of filling them with a colour."""
        return self.fill == "drop" and strategy.masks_images

    def columns(self, strategy: Strategy, has_batch_norm: bool) -> Columns:
        """Return the settings that affect a training with this strategy, as columns for the results table."""
        used = {
            "epochs": self.passes is None,
            "passes": self.passes is not None,
            "drop_path": self.drop_path is not None,
            "momentum": self.optimizer == "sgd",
            "batch_norm": has_batch_norm,
            "search": strategy.searches,
            "fill": strategy.masks_images,
            "step_epochs": self.schedule == "step",
            "unmasked_lr": self.unmasked_epochs > 0,
        }
        return {key: value for key, value in self.model_dump(mode="json").items() if used.get(key, True)}

    def used_identity(self, strategy: Strategy, has_batch_norm: bool) -> Identity:
        """Return the settings that go into the hash which identifies a training: only those that can affect it."""
        used = self.columns(strategy, has_batch_norm)
        return {key: value for key, value in self.identity().items() if key in used}

    def unmasked_identity(self, strategy: Strategy, has_batch_norm: bool) -> Identity:
        """Return the settings that affect the initial epochs without masks, so that trainings can share those epochs.

        The result also says whether masks will drop tokens, since such a model rounds differently even without masks.
        """
        used = {k: v for k, v in self.used_identity(strategy, has_batch_norm).items() if k not in _MASKED_ONLY}
        if self.step_epochs is None:  # that leaves these epochs their default schedule
            used.pop("step_epochs", None)
        return used | {"lr": self.rate(masked=False), "drops": self.drops(strategy)}

    def objective(self, strategy: Strategy | None) -> Objective:
        """Return the loss of the epochs with a strategy's masks or, given None, of the unmasked epochs."""
        return Objective(strategy, self.margin if strategy else 0.0, self.label_smoothing)

    def rate(self, masked: bool) -> float:
        """Return the full learning rate for the masked or for the unmasked epochs."""
        assert self.lr is not None
        return self.lr if masked or self.unmasked_lr is None else self.unmasked_lr
