"""From a model's settings to what planning needs to know: its architecture, its weights, and whether they fit."""

import inspect
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, split_model_name_tag
from torch import nn

from tasks.core import user_code
from tasks.core.errors import InputError, MissingInput, suggest
from tasks.core.hashing import digest_of, file_digest
from tasks.core.sizes import size_of
from tasks.data.preprocess import Preprocess
from tasks.models import checkpoints, transformers_layout
from tasks.models.anatomy import anatomy_of
from tasks.models.model import SAVED_WINDOWS, Architecture, Model, ModelInfo, function_named
from tasks.models.weights import Origin
from tasks.models.windows import WindowedViT


def _code_digest(arch: str) -> str:
    function = inspect.unwrap(function_named(arch))
    own = user_code.digests([arch.partition(":")[0]])
    if not user_code.digests([getattr(function, "__module__", None) or ""]):  # it is defined in an installed package
        source = inspect.getsourcefile(function)
        own["installed"] = file_digest(Path(source)) if source else "compiled"
    return digest_of(own) if len(own) > 1 else next(iter(own.values()))


def _timm_config(name: str) -> tuple[str, dict[str, Any]]:
    """The architecture and its weights' configuration. Old names are followed to today's."""
    for candidate in (name, name.lower().replace("-", "_"), name.lower().replace("-", "")):
        if current := timm.models.get_deprecated_models().get(candidate):
            candidate = current
        arch, tag = split_model_name_tag(candidate)
        if timm.is_model(arch):
            tags = [split_model_name_tag(full)[1] for full in timm.list_pretrained(f"{arch}.*")]
            try:
                config = get_pretrained_cfg(candidate)
            except RuntimeError as error:
                raise InputError(f"timm has no weights '{tag}' for {arch}. {suggest(tag, tags)}") from error
            return arch, config.to_dict() if config else {}
    raise InputError(f"timm has no model '{name}'. {suggest(split_model_name_tag(name)[0], timm.list_models())}")


def _described(origin: Origin, download: bool) -> dict[str, Any]:
    """The folder's or repository's own account of its model, in timm's terms."""
    config = origin.config("config.json", download)
    if "model_type" in config and "architecture" not in config:
        return transformers_layout.describe(config, origin.config("preprocessor_config.json", download), str(origin))
    return config


def inspect_model(
    model: Model, base: Path, download: bool = False, given: tuple[Origin, dict[str, Any]] | None = None
) -> ModelInfo:
    """Resolve names, fingerprint the weights, and check that they fit. Paths are relative to `base`.

    `given` is weights with their config.json, which stand in for those that the settings name.
    """
    assert model.arch is not None
    arch, weights = model.arch, {"random": "random", "pretrained": "pretrained"}.get(model.weights.lower())
    origin = None if weights else Origin.parse(model.weights, base)
    described: dict[str, Any] = {}
    custom = ":" in arch and "/" not in arch
    if given is not None:
        weights, (origin, described) = None, given
    elif not custom and ("/" in arch or (base / arch / "config.json").is_file()):
        home = Origin.parse(arch, base)
        if weights == "pretrained":
            (origin := home).weights_file(download)
        described = _described(home, download)
        if "architecture" not in described:
            raise InputError(f"{home} has no config.json that names its architecture. Give arch: and weights: apart.")
        arch = described["architecture"]
    elif origin is not None:
        described = _described(origin, download)
        if (
            not custom
            and "architecture" in described
            and not timm.is_model(arch)
            and arch not in timm.models.get_deprecated_models()
        ):
            arch = described["architecture"]
    custom = ":" in arch

    code = None
    config: dict[str, Any]
    if custom:
        code, config = _code_digest(arch), {}
    else:
        arch, config = _timm_config(arch)
    if weights == "pretrained" and origin is None and not custom:
        if config.get("hf_hub_id"):
            origin = Origin("hub", config["hf_hub_id"].rstrip("/"), config.get("hf_hub_filename"))
        elif config.get("url"):
            origin = Origin("url", config["url"])
        else:
            raise InputError(f"timm has no pretrained weights for {arch}. Give weights: a checkpoint, or random.")
    if weights == "pretrained" and origin is None:
        raise InputError(f"{arch} needs weights: a checkpoint, or random.")
    tag = config.get("tag") if weights == "pretrained" and not described else None
    config |= described.get("pretrained_cfg", {})
    args = described.get("model_args", {}) | model.args
    wanted_outputs = args.pop("num_classes", None)
    size = size_of(model.image_size) if model.image_size else tuple(config.get("input_size", (3, 224, 224))[1:])
    if not custom and "img_size" in args:
        side = args.pop("img_size")
        size = size if model.image_size else timm.layers.to_2tuple(side)
    windows = _windows(model, args.pop(SAVED_WINDOWS, [None, None]))
    architecture = Architecture(arch, args, size, described.get("norm_eps"), code, *windows)

    skeleton, other = architecture.skeleton(7), architecture.skeleton(11).state_dict()
    if isinstance(skeleton, WindowedViT) and skeleton.all_local:
        architecture = replace(architecture, local_blocks=None)
    if custom and (strays := user_code.stray_digests()):  # known only now that the model has been built
        architecture = replace(architecture, code=digest_of([code, strays]))
    head_keys = frozenset(key for key, value in skeleton.state_dict().items() if value.shape != other[key].shape)
    if custom:
        config = (getattr(skeleton, "pretrained_cfg", None) or getattr(skeleton, "default_cfg", None) or {}) | config
    anatomy = anatomy_of(skeleton, size)
    _check_runs(skeleton, architecture)
    preprocess = Preprocess.from_timm(config) if config.get("mean") or not custom else None
    info = ModelInfo(architecture, tag, preprocess, anatomy, head_keys, origin, outputs=wanted_outputs)
    if origin is None:
        return info
    info = replace(info, label_names=tuple(map(str, described.get("label_names") or ())))
    try:
        return _with_weights(info, origin, skeleton, download)
    except MissingInput as missing:
        return replace(info, missing=missing, outputs=config.get("num_classes") if tag else None)


def _windows(model: Model, saved: list[Any]) -> tuple[str | None, int | None]:
    """The model's own settings, or else those that it was saved with."""
    windows, local_blocks = model.windows or saved[0], saved[1] if model.local_blocks is None else model.local_blocks
    if windows is None and local_blocks is not None:
        raise InputError("local_blocks needs windows. Add windows:, like 14x2.")
    return windows, local_blocks


def _check_runs(skeleton: nn.Module, architecture: Architecture) -> None:
    """Find a size that the architecture cannot take now, not after Ray has started."""
    device = next(skeleton.parameters(), torch.empty(0)).device
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            skeleton(torch.empty(1, 3, *architecture.size, device=device))
    except Exception as error:
        if "meta" not in str(error).lower():
            height, width = architecture.size
            raise InputError(
                f"{architecture.name} cannot take a 3x{height}x{width} input: {error}. Check image_size:."
            ) from error


def _with_weights(info: ModelInfo, origin: Origin, skeleton: nn.Module, download: bool) -> ModelInfo:
    path = origin.weights_file(download)
    raw, wrappers = checkpoints.read_state(path)
    state = checkpoints.adapt(raw, skeleton, str(origin))
    heads = [key for key in sorted(info.head_keys) if key in state]
    outputs = len(state[heads[0]]) if heads else None
    if heads:
        checkpoints.check_fit(state, info.architecture.skeleton(outputs or 0), set(), str(origin))
    else:
        checkpoints.check_fit(state, skeleton, set(info.head_keys), str(origin))
    notes = tuple(f"using the EMA weights under '{key}'" for key in wrappers if "ema" in key)
    norm_eps = info.architecture.norm_eps
    if norm_eps is None and any(".layernorm_before." in key for key in raw):
        norm_eps = 1e-12  # a transformers ViT without its config.json: that library's default
    architecture = replace(info.architecture, norm_eps=norm_eps)
    return replace(info, architecture=architecture, digest=file_digest(path), outputs=outputs, notes=notes)
