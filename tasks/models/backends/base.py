"""`Backend`, the seam between masksweep and the libraries that models come from."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn

from tasks.core.sizes import Size
from tasks.data.preprocess import Preprocess
from tasks.models.checkpoints import State
from tasks.models.weights import Origin

Config = dict[str, Any]
"""A model's description in the layout of timm's config.json, which masksweep uses for every back end."""
OWN_KEY = "masksweep"


@dataclass(frozen=True)
class Found:
    """What a back end knows of an architecture from its name alone."""

    name: str
    """The name in its standard spelling, without any tag."""
    defaults: Config = field(default_factory=dict)
    """The library's configuration for the architecture's pretrained weights."""
    code: str | None = None
    """The digest of the user's source code, if the architecture is their own."""


@dataclass
class Export:
    """What a saved model's folder needs, besides masksweep's config and weights, for other libraries to load it."""

    outer_config: dict[str, Any] | None = None
    """The library's own config.json, if the folder must have that. masksweep's then goes inside it, under `OWN_KEY`."""
    files: dict[str, bytes] = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)
    """The Python expressions that load the bare classifier."""
    notes: list[str] = field(default_factory=list)
    """What a user of those expressions has to know."""


class Backend:
    """A source of architectures, which builds them, reads their weights and saves them.

    Every model that a back end creates takes normalised colour images [N, 3, H, W] and returns logits [N, classes].
    """

    name: ClassVar[str]
    is_named_in_ids: ClassVar[bool] = True
    """Whether ids and saved models record the back end. Those that came first are known by their architecture."""
    runs_users_code: ClassVar[bool] = False
    """Whether the models are the user's own code, which has to be examined, recorded and saved with them."""
    supports_channels_last: ClassVar[bool] = False
    """Whether the models are known to train correctly in PyTorch's channels-last memory format."""
    follows_timm_options: ClassVar[bool] = False
    """Whether the models take the options that timm's scripts record, such as `img_size`."""
    packages: ClassVar[tuple[str, ...]] = ()
    """The optional packages that loading a saved model needs."""

    def look_up(self, arch: str) -> Found:
        """Find an architecture by the name that a sweep file or a config.json gives, or raise `InputError`."""
        return Found(arch)

    def check_arguments(self, args: dict[str, Any], config: Config) -> None:
        """Raise `InputError` for any of the sweep file's `args` that `create` would accept and ignore."""

    def pretrained_origin(self, found: Found) -> Origin:
        """Return where the architecture's published weights are, or raise `InputError` if there are none."""
        raise NotImplementedError

    def create(self, name: str, args: dict[str, Any], size: Size, outputs: int) -> nn.Module:
        """Create a model with random weights and this many outputs, for inputs of this height and width."""
        raise NotImplementedError

    def convert(self, state: State, model: nn.Module, where: str) -> State:
        """Rename and resize a checkpoint's tensors for `model`. `where` names the checkpoint in error messages."""
        raise NotImplementedError

    def base_for_adapter(self, state: State, model: nn.Module, where: str) -> State:
        """Return a checkpoint's tensors as the library would hold them before an adapter is applied."""
        return state

    def standard_name(self, key: str, model: nn.Module) -> str:
        """Return a tensor's name in a form that is the same whichever version of the library wrote it."""
        return key

    def preprocessing(self, config: Config, model: nn.Module) -> Preprocess | None:
        """Return the preprocessing that a `pretrained_cfg` or the model itself states, or None if neither does."""
        return Preprocess.from_timm(config) if config.get("mean") is not None else None

    def saved_args(self, name: str, args: dict[str, Any], size: Size) -> dict[str, Any]:
        """Return the arguments that a saved model's config records for its architecture."""
        return dict(args)

    def export(self, config: Config, weights: bytes, folder: str) -> Export:
        """Make what other libraries need in order to load a model that is being saved to `folder`."""
        return Export()
