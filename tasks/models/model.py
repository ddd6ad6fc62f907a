"""A model's settings in a sweep file, what planning learns about the model, and building it as a PyTorch module."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, WithJsonSchema, field_validator
from torch import nn
from torch.overrides import TorchFunctionMode

from tasks.core.errors import InputError, MissingInput
from tasks.core.hashing import digest_of
from tasks.core.settings import Count, Settings, Sides
from tasks.core.sizes import Size, size_of
from tasks.core.values import Identity
from tasks.data.preprocess import Preprocess
from tasks.models import state_dicts
from tasks.models.anatomy import Anatomy
from tasks.models.backends import BACKENDS, DEFAULT_BACKEND
from tasks.models.backends.base import Backend
from tasks.models.backends.function import names_function
from tasks.models.loading import WeightFiles
from tasks.models.weights import Origin
from tasks.models.windows import windowed
from tasks.models.zero_shot import ZeroShot

MAX_SIDE = 4096
SAVED_WINDOWS = "masksweep_windows"
"""The key for the window settings among a saved model's arguments.

timm does not know it and so refuses the folder, where it would otherwise load the weights as another classifier.
"""


def _prompts(value: Any) -> Any:
    """Parse one prompt or a list of them, and check that each has a place for the class's name."""
    prompts = value if isinstance(value, list | tuple) else [value]
    if not prompts or not all(isinstance(prompt, str) and "{}" in prompt for prompt in prompts):
        raise ValueError('each prompt is text in quotes, with {} for the class\'s name, like "a photo of a {}.".')
    return prompts


Prompts = Annotated[
    tuple[str, ...],
    BeforeValidator(_prompts),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]


class Model(Settings):
    """A model in a sweep file: its architecture, its weights and its input size."""

    arch: str | None = None
    """The architecture: a timm name, a Hugging Face repository or package.module:function. Default: the name."""
    weights: str = "pretrained"
    """Where the weights come from: pretrained, random, a path, a URL or a Hugging Face repository."""
    use_ema: bool = True
    """Use a checkpoint's EMA (moving average) weights, if it has any."""
    allow_chance: bool = False
    """Evaluate the given weights even if they score no better than guessing, which is otherwise an error."""
    args: dict[str, Any] = {}
    """Keyword arguments for the architecture."""
    image_size: Sides | None = None
    """The size of the model's input in pixels, like 224 or 160x320. Default: the size that the weights are for."""
    windows: Sides | None = None
    """Split a ViT's tokens into windows of rows x columns, like 14x2, which its first blocks see one at a time."""
    local_blocks: Count | None = None
    """How many of a windowed ViT's blocks, from the first, see only one window at a time. Default: all."""
    zero_shot: Prompts | None = None
    """Make a CLIP or SigLIP a classifier with this prompt, or these: {} stands for each class's name."""

    @property
    def own_module(self) -> str | None:
        """The user's module that builds the model, if `arch` names a function."""
        return self.arch.partition(":")[0] if self.arch and names_function(self.arch) else None

    @field_validator("image_size")
    @classmethod
    def _bounded(cls, size: str | None) -> str | None:
        if size is not None and max(size_of(size)) > MAX_SIDE:
            raise ValueError(f"a side may be at most {MAX_SIDE} px.")
        return size


class _NoInitialValues(TorchFunctionMode):
    """A context that skips random initialisation for tensors on the meta device.

    Such tensors have no values, yet pretending to draw them takes most of the time that building a model there needs.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawing = ("uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_")
        if getattr(func, "__name__", "") in drawing and args and getattr(args[0], "is_meta", False):
            return args[0]
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Architecture:
    """Everything that is needed to create a model's layers, apart from the number of classes and the weights.

    The field names and values enter the ids of stored trainings and evaluations.
    """

    name: str
    """A timm architecture, a class of transformers', or package.module:function for a user's own model."""
    args: dict[str, Any]
    size: Size
    """The input's (height, width) in pixels."""
    norm_eps: float | None = None
    """The epsilon for every LayerNorm, if the weights need another than the architecture's own."""
    code: str | None = None
    """The digest of a user's own model's source, and of the user's modules that it imports. Otherwise None."""
    windows: str | None = None
    local_blocks: int | None = None
    """How many blocks of a windowed ViT see only one window at a time. None for all."""
    backend_name: str = DEFAULT_BACKEND

    @property
    def backend(self) -> Backend:
        """The library, or the user's code, that builds the model."""
        return BACKENDS[self.backend_name]

    def identity(self) -> Identity:
        """Return the values that identify this architecture in a stored result's id."""
        identity = {key: value for key, value in vars(self).items() if value is not None}
        if not self.backend.is_named_in_ids:
            del identity["backend_name"]
        return identity

    def create(self, outputs: int) -> nn.Module:
        """Create the model with random weights and this many outputs. It takes colour images and returns logits."""
        model = self.backend.create(self.name, self.args, self.size, outputs)
        for module in model.modules():
            if self.norm_eps is not None and isinstance(module, nn.LayerNorm):
                module.eps = self.norm_eps
        return model if self.windows is None else windowed(model, self.windows, self.local_blocks)

    def skeleton(self, outputs: int) -> nn.Module:
        """Create the model on the meta device, where tensors have shapes but take no memory.

        An architecture that cannot be created there is created on the CPU.
        """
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
            remedy = "Check args: and image_size:."
            if any(isinstance(value, list | dict) for value in self.args.values()):
                remedy += " A list under args is one value. To sweep or tune an argument, write {grid: [...]}."
            raise InputError(f"cannot build {self.name}: {error!r}. {remedy}") from error


@dataclass(frozen=True)
class ModelInfo:
    """What planning learns about a model: its architecture, its weights, its preprocessing and its head's classes.

    A model is inspected once, however many data sets, strategies and seeds the sweep combines it with.
    """

    architecture: Architecture
    tag: str | None
    """timm's tag for the pretrained weights, like "augreg_in21k_ft_in1k", if those are used."""
    preprocess: Preprocess | None
    """The preprocessing that the weights expect. None if a user's own model does not say."""
    anatomy: Anatomy
    head_keys: frozenset[str]
    """The state dict's keys whose shapes depend on the number of classes."""
    origin: Origin | None
    """Where the weights come from. None for random weights."""
    digest: str | None = None
    """The hash of the weights file."""
    outputs: int | None = None
    """The number of outputs of the weights' head. None if there is no head, or its size is not known."""
    label_names: tuple[str, ...] = ()
    """The class name of each of the head's outputs, if the weights come with them."""
    notes: tuple[str, ...] = ()
    """What the user is told about how the model was read."""
    missing: MissingInput | None = None
    """Why the weights are not on this machine. The other fields hold what can be known without them."""
    impurity: str | None = None
    """Why a user's own model cannot be certified, if its logits depend on more than the one image."""
    mistraced: bool = False
    """Whether tracing a user's own model gives a wrong graph. Stored steps that trusted that graph are not reused."""
    returns: str = "logits"
    """What a user's own model returns before it is converted to logits: one of `outputs.Returns`."""
    allow_chance: bool = False
    kept_outputs: tuple[int, ...] = ()
    """The outputs that remain if the weights' head is cut down to a data set's classes."""
    wrapper_statistics: dict[str, list[float]] = field(default_factory=dict)
    """The mean and std of a normalising layer that the checkpoint had around the model."""
    unusable_preprocessing: dict[str, str] = field(default_factory=dict)
    """The reason for each setting of `Preprocess` that the checkpoint states in a form that cannot be used."""
    has_own_crop: bool = False
    """Whether the weights record the crop of their own training, which then holds for small images too."""
    takes_grey: bool = False
    """Whether the model has one input channel."""
    one_logit: bool = False
    """Whether the weights' head has a single output, which is read as two classes."""
    fixed_head: bool = False
    """Whether a user's own model has `outputs` outputs whatever `num_classes` it is given."""
    unread_head: str | None = None
    """Why the weights' head cannot be loaded, if it cannot."""
    names_are_inferred: bool = False
    """Whether `label_names` come from inside the checkpoint or from timm's class map, and not from a config.json."""
    sorts_naturally: bool = False
    """Whether timm's folder reader numbered the classes that the weights were trained on."""
    missing_class_map: str | None = None
    """The file of class names that the weights were trained with, if it has not been found."""
    zero_shot: ZeroShot | None = None
    """How the head is made from the class names, for a zero-shot classifier."""
    for_training: "ModelInfo | None" = None
    """The model that training starts from, if that is not this one but its backbone with a new kind of head."""

    @property
    def size(self) -> Size:
        """The (height, width) of the model's input, in pixels."""
        return self.architecture.size

    def identity(self) -> Identity:
        """Return the values that identify this model in a stored result's id: its architecture and weights' digest.

        Optional settings, such as `use_ema`, are included only if they differ from their usual values, so that results
        that were stored before those settings existed keep their ids.
        """
        identity = self.architecture.identity()
        if self.origin and not self.origin.use_ema:
            identity["use_ema"] = False
        if self.origin and self.origin.any_ema_key:
            identity["any_ema_key"] = True
        if self.one_logit:
            identity["one_logit"] = True
        if self.kept_outputs:
            identity["kept_outputs"] = digest_of(self.kept_outputs)
        if self.zero_shot:
            identity["zero_shot"] = self.zero_shot.identity()
        identity["weights"] = self.digest or "random"
        return identity

    def identity_with_preprocessing(self) -> Identity:
        """Return the architecture, the weights' digest and the preprocessing, for the id of a stored result.

        This is for an auxiliary model, such as a saliency model, which preprocesses images in its own way.
        """
        return self.identity() | {"preprocess": self.preprocess and self.preprocess.identity()}

    @property
    def supports_channels_last(self) -> bool:
        """Whether PyTorch's channels-last memory format is known to be safe for training the model."""
        return self.architecture.backend.supports_channels_last

    def build(self, outputs: int, seed: int = 0) -> nn.Module:
        """Build the model with its weights, on the CPU and in evaluation mode.

        If `outputs` is not the size of the weights' head, the model gets a new head. `seed` seeds whatever is
        initialised at random.
        """
        dropped = self.head_keys if outputs != self.outputs else frozenset()
        return build_model(
            self.architecture, outputs, seed, self.origin, self.digest, dropped, self.kept_outputs, self.zero_shot
        )


def build_model(
    architecture: Architecture,
    outputs: int,
    seed: int,
    origin: Origin | None,
    digest: str | None,
    dropped: frozenset[str] = frozenset(),
    kept_outputs: tuple[int, ...] = (),
    zero_shot: ZeroShot | None = None,
) -> nn.Module:
    """Create a model and load the weights file with this digest into it, downloading the file if necessary.

    The keys in `dropped` keep their random initial values. Loading is not strict, because planning has already checked
    that this very file fits.
    """
    torch.manual_seed(seed)
    model = architecture.create(outputs)
    if origin is not None:
        files = WeightFiles.read(replace(origin, digest=digest), download=True)
        if files.digest != digest:
            raise InputError(f"{origin} is not the file that the sweep was planned with. Run the sweep again.")
        state = files.matched_to(architecture.backend, model).state
        if zero_shot and outputs:
            state |= zero_shot.head(files.tensors(architecture.backend, model), files.digest)
        state = state_dicts.with_two_outputs(state, model)
        if kept_outputs:
            state = state_dicts.with_only_outputs(state, model, kept_outputs)
        model.load_state_dict({key: value for key, value in state.items() if key not in dropped}, strict=False)
    return model.float().eval()
