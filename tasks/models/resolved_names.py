"""Resolves the `arch` and `weights` settings of a model to an architecture and a source of weights.

Only names and config files are read here. The weights themselves are read by `inspection`.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from timm.models import get_pretrained_cfg, split_model_name_tag

from tasks.core import user_code
from tasks.core.errors import InputError, suggest
from tasks.core.hashing import digest_of, file_digest
from tasks.core.user_files import outside_digests
from tasks.models import transformers_layout
from tasks.models.model import Model, function_named
from tasks.models.weights import Origin


@dataclass(frozen=True)
class ResolvedNames:
    """The architecture and the source of weights that a model's settings name, before any weights are read."""

    arch: str
    """A timm architecture without its tag, or package.module:function."""
    code: str | None
    """The digest of the source code of a user's own model. None for a timm model."""
    timm_config: dict[str, Any]
    """timm's built-in configuration for the architecture's pretrained weights."""
    folder_config: dict[str, Any]
    """The config.json of the weights' folder or repository, in timm's terms. Empty if there is none."""
    origin: Origin | None
    """Where the weights come from. None for random weights."""
    uses_timm_weights: bool
    """Whether the weights are the pretrained ones that `timm_config` was written for."""


def _code_digest(arch: str) -> str:
    """Return a digest of the file that defines a user's model function, and of the user's files that it imports."""
    function = inspect.unwrap(function_named(arch))
    module = arch.partition(":")[0]
    digests = user_code.digests([module])
    lies_beside_sweep = user_code.digests([getattr(function, "__module__", None) or ""])
    if not lies_beside_sweep:
        source = inspect.getsourcefile(function)
        digests["installed"] = file_digest(Path(source)) if source else "compiled"
    installed = digests.get("installed")
    digests |= {file: digest for file, digest in outside_digests([module]).items() if digest != installed}
    return digest_of(digests) if len(digests) > 1 else next(iter(digests.values()))


def look_up_in_timm(name: str) -> tuple[str, dict[str, Any]]:
    """Return the timm architecture for a model name, and the configuration of its pretrained weights.

    Deprecated names are followed to the current ones, and letter case and hyphens are forgiven.
    """
    for spelling in (name, name.lower().replace("-", "_"), name.lower().replace("-", "")):
        current = timm.models.get_deprecated_models().get(spelling) or spelling
        arch, tag = split_model_name_tag(current)
        if timm.is_model(arch):
            tags = [split_model_name_tag(full)[1] for full in timm.list_pretrained(f"{arch}.*")]
            try:
                config = get_pretrained_cfg(current)
            except RuntimeError as error:
                raise InputError(f"timm has no weights '{tag}' for {arch}. {suggest(tag, tags)}") from error
            return arch, config.to_dict() if config else {}
    raise InputError(f"timm has no model '{name}'. {suggest(split_model_name_tag(name)[0], timm.list_models())}")


def _is_timm_name(arch: str) -> bool:
    return timm.is_model(arch) or arch in timm.models.get_deprecated_models()


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _read_folder_config(origin: Origin, download: bool) -> dict[str, Any]:
    """Read the config.json of a model's folder or repository, and translate it into timm's current layout."""
    config = _without_nulls(origin.config("config.json", download))
    if "model_type" in config and "architecture" not in config:
        processor = _without_nulls(origin.config("preprocessor_config.json", download))
        try:
            return transformers_layout.describe(config, processor, str(origin))
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{origin}'s config files are not as transformers writes them ({error!r}).") from error
    if "architecture" in config and "pretrained_cfg" not in config:  # timm's older layout, which has no nesting
        config |= {"pretrained_cfg": dict(config), "label_names": config.get("label_names") or config.get("labels")}
    names = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names") or config.get("id2label")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if names:
        config["label_names"] = names
    return config


def _pretrained_origin(arch: str, timm_config: dict[str, Any]) -> Origin:
    """Return where timm publishes an architecture's pretrained weights."""
    if timm_config.get("hf_hub_id"):
        return Origin("hub", timm_config["hf_hub_id"].rstrip("/"), timm_config.get("hf_hub_filename"))
    if timm_config.get("url"):
        return Origin("url", timm_config["url"])
    raise InputError(f"timm has no pretrained weights for {arch}. Give weights: a checkpoint, or random.")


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
    folder_config: dict[str, Any] = {}
    names_function = ":" in arch and "/" not in arch
    if given is not None:
        origin, folder_config = given
    elif not names_function and ("/" in arch or (base / arch / "config.json").is_file()):
        folder = Origin.parse(arch, base)
        if wants_pretrained:
            origin = folder
            origin.weights_file(download)  # so that missing weights are reported before a missing config.json
        folder_config = _read_folder_config(folder, download)
        if "architecture" not in folder_config:
            raise InputError(
                f"{folder} has no config.json that names its architecture. Give arch: and weights: separately."
            )
        arch = folder_config["architecture"]
    elif origin is not None:
        folder_config = _read_folder_config(origin, download)
        if not names_function and "architecture" in folder_config and not _is_timm_name(arch):
            arch = folder_config["architecture"]

    code = None
    timm_config: dict[str, Any] = {}
    if ":" in arch:
        code = _code_digest(arch)
    else:
        arch, timm_config = look_up_in_timm(arch)
    if wants_pretrained and origin is None:
        if code is not None:
            raise InputError(f"{arch} needs weights: a checkpoint, or random.")
        origin = _pretrained_origin(arch, timm_config)
    return ResolvedNames(arch, code, timm_config, folder_config, origin, wants_pretrained and not folder_config)
