"""Resolves the `arch` and `weights` settings of a model to a back end, an architecture and a source of weights.

Only names and config files are read here. The weights themselves are read by `inspection`.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tasks.core.errors import InputError, MissingInput
from tasks.models import lora
from tasks.models.backends import choose_backend
from tasks.models.backends.base import Backend, Config, Found
from tasks.models.backends.function import names_function
from tasks.models.folder_configs import NOTES, read_folder_config, with_weights_own_settings
from tasks.models.model import Model
from tasks.models.weights import ADAPTER_FILES, Origin


@dataclass(frozen=True)
class ResolvedNames:
    """The architecture and the source of weights that a model's settings name, before any weights are read."""

    backend: Backend
    found: Found
    folder: Origin | None
    """The folder or repository whose config files describe the model, if there is one."""
    folder_config: Config
    """Its config.json, in timm's terms. Empty if there is none."""
    origin: Origin | None
    """Where the weights come from. None for random weights."""
    uses_default_weights: bool
    """Whether the weights are the pretrained ones that `found.defaults` was written for."""


def _is_adapter(origin: Origin, download: bool) -> bool:
    with suppress(MissingInput):
        return origin.kind in ("path", "hub") and origin.weights_file(download).name in ADAPTER_FILES
    return False


def _base_of(adapter: Origin, base: Path, download: bool) -> Origin:
    """Return the model that an adapter's config names as its base. A path may start from any of the usual places."""
    config = adapter.config(lora.CONFIG_FILE, download)
    name = config.get("base_model_name_or_path")
    if isinstance(name, str) and name:
        places = [base, *Path(adapter.location).parents][:3] if adapter.kind == "path" else []
        for place in places:
            if (place / name / "config.json").is_file():
                return Origin("path", str((place / name).absolute()))
        found = Origin.parse(f"{name}@{config['revision']}" if config.get("revision") else name, base)
        if found.kind == "hub":
            return found
    raise InputError(
        f"{adapter} is a LoRA adapter, and its base model ({name}) is not found. Give that model as arch:, and the "
        "adapter as weights:."
    )


def _described(folders: list[Origin], origin: Origin | None, download: bool, zero_shot: bool) -> Config:
    """Read the config files in `folders`. Those beside the weights decide the class names and the preprocessing."""
    config = read_folder_config(folders, download, zero_shot)
    if origin is None or origin in folders:
        return config
    if origin.adapter is None:
        return with_weights_own_settings(config, read_folder_config([origin, *folders], download, zero_shot))
    if config.get("label_names") and not origin.adapter.config("config.json", download):
        note = f"{origin.adapter} has no config.json, so its class names are its base model's if they are as many"
        return config | {NOTES: [*config.get(NOTES, ()), note]}
    return config


def resolve_names(
    model: Model, base: Path, download: bool, given: tuple[Origin, dict[str, Any]] | None
) -> ResolvedNames:
    """Work out which architecture and which weights a model's settings name, and return them as `ResolvedNames`.

    Paths are relative to `base`. `given`, if set, is a pair of a weights location and the content of its config.json,
    to use instead of the weights that `model` names.
    """
    assert model.arch is not None
    arch = model.arch
    wants_pretrained = model.weights.lower() == "pretrained" and given is None
    origin = None if model.weights.lower() in ("random", "pretrained") else Origin.parse(model.weights, base)
    arch_folder = None
    if given is None and not names_function(arch) and ("/" in arch or _holds_model(base / arch)):
        arch_folder = Origin.parse(arch, base)
        if wants_pretrained:
            origin = arch_folder
            origin.weights_file(download)  # so that missing weights are reported before a missing config.json

    folder = arch_folder or origin
    folders = [folder] if folder else []
    if given is None and origin is not None and _is_adapter(origin, download):
        lora.check_adapter_config(origin.config(lora.CONFIG_FILE, download), str(origin))
        folder = arch_folder if arch_folder and arch_folder != origin else _base_of(origin, base, download)
        folders = [origin, folder]
        origin = replace(folder, adapter=origin)

    folder_config: Config = {}
    if given is not None:
        origin, folder_config = given
    elif folders:
        folder_config = _described(folders, origin, download, zero_shot=bool(model.zero_shot))
    if model.zero_shot and given is not None:
        raise InputError("weights from a sweep have their head already, and no text tower. Remove zero_shot.")
    if model.zero_shot and (not folders or origin is None or names_function(arch)):
        raise InputError("zero_shot needs a pretrained CLIP or SigLIP: give its repository or folder as arch:.")
    if arch_folder and "architecture" not in folder_config:
        raise InputError(
            f"{arch_folder} has no config.json that names its architecture. Give arch: and weights: separately."
        )

    backend, arch = choose_backend(folder_config["architecture"] if arch_folder else arch, folder_config)
    if folder_config.get("backend", backend.name) != backend.name:  # its settings are not this architecture's
        folder_config = {key: value for key, value in folder_config.items() if key != "model_args"}
    found = backend.look_up(arch)
    if model.args:
        backend.check_arguments(model.args, folder_config)
    if wants_pretrained and origin is None:
        origin = backend.pretrained_origin(found)
    return ResolvedNames(backend, found, folder, folder_config, origin, wants_pretrained and not folder_config)


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / lora.CONFIG_FILE).is_file()
