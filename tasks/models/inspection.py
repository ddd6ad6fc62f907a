"""From a model's settings to what planning needs to know: its architecture, its weights, and whether they fit."""

import inspect
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from pydantic import ValidationError
from timm.models import get_pretrained_cfg, split_model_name_tag
from torch import nn

from tasks.core import user_code
from tasks.core.errors import InputError, MissingInput, suggest
from tasks.core.hashing import digest_of, file_digest
from tasks.core.sizes import size_of
from tasks.data.preprocess import Preprocess
from tasks.models import checkpoints, fitting, transformers_layout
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
    if "architecture" in config and "pretrained_cfg" not in config:  # timm's older layout, with all at the top
        config |= {"pretrained_cfg": dict(config), "label_names": config.get("label_names") or config.get("labels")}
    names = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    return config | {"label_names": names} if names else config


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
    info = replace(info, allow_chance=model.allow_chance)
    if origin is None:
        return info
    info = replace(info, label_names=tuple(map(str, described.get("label_names") or ())))
    try:
        return _with_weights(info, model, skeleton, described.get("pretrained_cfg", {}), download)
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


def _checked_patches(saved: checkpoints.State, skeleton: nn.Module, origin: Origin, asked_for: bool) -> list[str]:
    """timm resamples a transformer's embeddings to fit, and says nothing."""
    if side := fitting.other_patch_size(saved, skeleton):
        if not asked_for:
            raise InputError(
                f"{origin} is for patches of {side} px, so the shapes differ from this architecture's. Name the right "
                f"arch:, or set args: {{patch_size: {side}}}."
            )
        return [f"the weights' patches of {side} px are resampled, so the model needs training"]
    if side := fitting.other_resolution(saved, skeleton):
        return [
            f"the weights are for {side} px, so their position embeddings are resampled; image_size: {side} avoids that"
        ]
    return []


def _own_preprocessing(info: ModelInfo, stated: dict[str, Any], origin: Origin) -> ModelInfo:
    """What the file itself says, in timm's words."""
    names = {"mean": "mean", "std": "std", "crop_pct": "crop", "interpolation": "interpolation"}
    values = {}
    for theirs, ours in names.items():
        if _is_stated(theirs, value := stated.get(theirs)):
            try:
                values[ours] = getattr(Preprocess.model_validate({ours: value}), ours)
            except ValidationError as error:
                note = f"the {theirs} that {origin} states is ignored ({Preprocess.explain(error.errors()[0])})"
                info = replace(info, notes=(*info.notes, note))
    if info.preprocess is None and not {"mean", "std"} <= values.keys():
        return info
    preprocess = (info.preprocess or Preprocess()).model_copy(update=values)
    notes = (*info.notes, f"taken from the checkpoint: {', '.join(values)}")
    return info if preprocess == info.preprocess else replace(info, preprocess=preprocess, notes=notes)


def _is_stated(key: str, value: object) -> bool:
    """timm saves a mean or std as a list. A lone number is some other script's option, such as its noise."""
    return isinstance(value, list | tuple if key in ("mean", "std") else str | int | float) and bool(value)


def _with_weights(
    info: ModelInfo, model: Model, skeleton: nn.Module, configured: Collection[str], download: bool
) -> ModelInfo:
    """`configured` is the preprocessing that a config.json gives, which comes before the file's own account."""
    origin = info.origin
    assert origin is not None
    path = origin.weights_file(download)
    saved = checkpoints.read_checkpoint(path, model.use_ema)
    fit = fitting.fitted(saved.tensors, skeleton, str(origin), model.use_ema)
    asked_for = model.weights.lower() == "pretrained" and "patch_size" in model.args
    notes = _checked_patches(fit.as_saved, skeleton, origin, asked_for)
    heads = [key for key in sorted(info.head_keys) if key in fit.state]
    outputs = len(fit.state[heads[0]]) if heads else None
    if heads:
        fitting.check_fit(fit.state, info.architecture.skeleton(outputs or 0), set(), str(origin))
    else:
        fitting.check_fit(fit.state, skeleton, set(info.head_keys), str(origin))
    if (ema_under := saved.ema_under or fit.ema_under) and model.use_ema:
        notes.append(f"using the EMA weights under '{ema_under}'; use_ema: false takes the others")
    if saved.unused_ema and model.use_ema and not ema_under:
        notes.append(f"the weights under '{saved.unused_ema}' are not used; save them alone to use them")
    if (side := saved.trained_side) and not model.image_size and side != info.size[0]:
        notes.append(f"the checkpoint was trained at {side} px, and the model gets {info.size[0]}; see image_size:")
    norm_eps = info.architecture.norm_eps
    if norm_eps is None and any(".layernorm_before." in key for key in saved.tensors):
        norm_eps = 1e-12  # a transformers ViT without its config.json: that library's default
    digest, architecture = checkpoints.digest(path), replace(info.architecture, norm_eps=norm_eps)
    origin = replace(origin.pinned(path, digest), use_ema=model.use_ema or not ema_under)
    info = replace(info, architecture=architecture, origin=origin, digest=digest, outputs=outputs, notes=tuple(notes))
    info = replace(info, wrapper_statistics=fit.normalisation)
    stated = {key: value for key, value in saved.options.items() if key not in configured}
    return _own_preprocessing(info, stated | fit.normalisation, origin)
