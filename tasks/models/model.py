"""A model's settings, what planning learns about it, and building it."""

import importlib
from dataclasses import dataclass, field, replace
from typing import Any

import timm
import torch
from pydantic import field_validator
from timm.models import get_pretrained_cfg
from torch import nn
from torch.overrides import TorchFunctionMode

from tasks.core.errors import InputError, MissingInput
from tasks.core.hashing import digest_of
from tasks.core.settings import Count, Settings, Sides
from tasks.core.sizes import Size, size_of
from tasks.core.values import Identity
from tasks.data.preprocess import Preprocess
from tasks.models import checkpoints, fitting
from tasks.models.anatomy import Anatomy
from tasks.models.greyscale import taking_colour
from tasks.models.outputs import returning_logits
from tasks.models.weights import Origin
from tasks.models.windows import windowed

MAX_SIDE = 4096
SAVED_WINDOWS = "masksweep_windows"
"""Among a saved model's arguments. timm then refuses the folder, where it would otherwise load another classifier."""


class Model(Settings):
    arch: str | None = None
    """A timm name, a Hugging Face repository, or package.module:function. Default: the model's name."""
    weights: str = "pretrained"
    """pretrained, random, a path, a URL or a Hugging Face repository."""
    use_ema: bool = True
    """Take a checkpoint's EMA weights, if it has any."""
    allow_chance: bool = False
    """Evaluate the given weights even if they score no better than guessing, which is otherwise an error."""
    args: dict[str, Any] = {}
    """Keyword arguments for the architecture."""
    image_size: Sides | None = None
    """The input's size. Default: the weights' own."""
    windows: Sides | None = None
    """For a ViT: rows x columns of tokens that its local blocks see at a time, like 14x2."""
    local_blocks: Count | None = None
    """With windows: how many blocks, from the first, are local. Default: all."""

    @field_validator("image_size")
    @classmethod
    def _bounded(cls, size: str | None) -> str | None:
        if size is not None and max(size_of(size)) > MAX_SIDE:
            raise ValueError(f"a side may be at most {MAX_SIDE} px.")
        return size


class _NoInitialValues(TorchFunctionMode):
    """A tensor without memory has no values to draw, and pretending to draw them takes most of a skeleton's time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawing = ("uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_")
        if getattr(func, "__name__", "") in drawing and args and getattr(args[0], "is_meta", False):
            return args[0]
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Architecture:
    name: str
    args: dict[str, Any]
    size: Size
    norm_eps: float | None = None
    code: str | None = None
    """For package.module:function, the digest of the module's source and of the user's modules that it imports."""
    windows: str | None = None
    local_blocks: int | None = None
    """None for all."""

    @property
    def takes_size(self) -> bool:
        config = None if self.code else get_pretrained_cfg(self.name)
        return bool(config and config.fixed_input_size)

    def create(self, outputs: int) -> nn.Module:
        if self.code:
            model = function_named(self.name)(num_classes=outputs, **self.args)
            model = returning_logits(taking_colour(model, self.size, is_users_own=True), self.size)
        else:
            sized: dict[str, Any] = {"img_size": self.size} if self.takes_size else {}
            model = timm.create_model(self.name, num_classes=outputs, **(sized | self.args))
            model = taking_colour(model, self.size, is_users_own=False)
        for module in model.modules():
            if self.norm_eps is not None and isinstance(module, nn.LayerNorm):
                module.eps = self.norm_eps
        return model if self.windows is None else windowed(model, self.windows, self.local_blocks)

    def skeleton(self, outputs: int) -> nn.Module:
        """The modules without their memory, where the architecture allows that."""
        try:
            with torch.device("meta"), _NoInitialValues():
                return self.create(outputs).eval()
        except Exception:
            pass
        try:
            return self.create(outputs).eval()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot build {self.name}: {error!r}. Check args: and image_size:.") from error


@dataclass(frozen=True)
class ModelInfo:
    """What planning learns about a model, once for all its cells."""

    architecture: Architecture
    tag: str | None
    preprocess: Preprocess | None
    anatomy: Anatomy
    head_keys: frozenset[str]
    origin: Origin | None
    """None for random weights."""
    digest: str | None = None
    outputs: int | None = None
    """The size of the head in the weights."""
    label_names: tuple[str, ...] = ()
    """The head's classes, if the weights come with them."""
    notes: tuple[str, ...] = ()
    missing: MissingInput | None = None
    """Why the weights are not here. All else is known without them."""
    impurity: str | None = None
    """Why it cannot be certified, if a user's own model is not a function of one image."""
    mistraced: bool = False
    """A user's own model whose traced graph misleads. Steps that once trusted that graph are not served again."""
    returns: str = "logits"
    """What a user's own model gives before `returning_logits` has converted it."""
    allow_chance: bool = False
    kept_outputs: tuple[int, ...] = ()
    """If the weights' head is cut down to some of its outputs: which."""
    wrapper_statistics: dict[str, list[float]] = field(default_factory=dict)
    """The mean and std of a normalising layer that the checkpoint had around the model."""
    unusable_preprocessing: dict[str, str] = field(default_factory=dict)
    """For each setting of `Preprocess` that the checkpoint states in a form that cannot be used: why not."""
    has_own_crop: bool = False
    """The weights record the crop of their own training, which then holds for small images too."""
    takes_grey: bool = False
    """It has one input channel."""
    one_logit: bool = False
    """The weights' head has one output, which is read as two."""
    fixed_head: bool = False
    """A user's own model that has `outputs` outputs whatever `num_classes` it is given."""
    unread_head: str | None = None
    """Why the weights' head is left out, if it is."""
    names_are_inferred: bool = False
    """`label_names` come from inside the checkpoint or from timm's class map, and not from a config.json."""
    sorts_naturally: bool = False
    """timm's folder reader numbered the classes that the weights were trained on."""
    missing_class_map: str | None = None
    """The file of class names that the weights were trained with, if it has not been found."""

    @property
    def size(self) -> Size:
        return self.architecture.size

    def identity(self) -> Identity:
        identity = {key: value for key, value in vars(self.architecture).items() if value is not None}
        identity |= {"use_ema": False} if self.origin and not self.origin.use_ema else {}
        identity |= {"any_ema_key": True} if self.origin and self.origin.any_ema_key else {}
        identity |= {"one_logit": True} if self.one_logit else {}
        identity |= {"kept_outputs": digest_of(self.kept_outputs)} if self.kept_outputs else {}
        return identity | {"weights": self.digest or "random"}

    def identity_with_input(self) -> Identity:
        """For a model that keeps its own preprocessing, as a saliency model does."""
        return self.identity() | {"preprocess": self.preprocess and self.preprocess.identity()}

    @property
    def bears_channels_last(self) -> bool:
        """A user's own model may not."""
        return self.architecture.code is None

    def build(self, outputs: int, seed: int = 0) -> nn.Module:
        """The model on the CPU, in evaluation mode. `seed` draws whatever the weights do not give."""
        dropped = self.head_keys if outputs != self.outputs else frozenset()
        return build_model(self.architecture, outputs, seed, self.origin, self.digest, dropped, self.kept_outputs)


def build_model(
    architecture: Architecture,
    outputs: int,
    seed: int,
    origin: Origin | None,
    digest: str | None,
    dropped: frozenset[str] = frozenset(),
    kept_outputs: tuple[int, ...] = (),
) -> nn.Module:
    """Loads leniently, because planning has checked the fit of the file with this digest."""
    torch.manual_seed(seed)
    model = architecture.create(outputs)
    if origin is not None:
        path = replace(origin, digest=digest).weights_file(download=True)
        if checkpoints.digest(path) != digest:
            raise InputError(f"{origin} is not the file that the sweep was planned with. Run the sweep again.")
        saved = checkpoints.read_checkpoint(path, origin.use_ema, origin.any_ema_key).tensors
        state = fitting.with_two_outputs(fitting.fitted(saved, model, str(origin), origin.use_ema).state, model)
        state = fitting.with_only_outputs(state, model, kept_outputs) if kept_outputs else state
        model.load_state_dict({key: value for key, value in state.items() if key not in dropped}, strict=False)
    return model.float().eval()


def function_named(arch: str) -> Any:
    module, _, name = arch.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(f"cannot import {arch}: {error!r}. Install its package or put it on PYTHONPATH.") from error
