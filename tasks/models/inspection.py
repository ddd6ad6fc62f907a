"""From a model's settings to what planning needs to know: its architecture, its weights, and whether they fit."""

import inspect
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, split_model_name_tag
from torch import nn

from tasks.core import user_code
from tasks.core.errors import InputError, MissingInput, suggest
from tasks.core.hashing import digest_of, file_digest
from tasks.core.own_files import outside_digests
from tasks.core.sizes import Size, size_of
from tasks.data.preprocess import Preprocess
from tasks.models import checkpoints, fitting, greyscale, transformers_layout
from tasks.models.adopting import with_recorded_classes, with_recorded_options, with_recorded_preprocessing
from tasks.models.anatomy import anatomy_of
from tasks.models.checkpoints import Checkpoint
from tasks.models.model import MAX_SIDE, SAVED_WINDOWS, Architecture, Model, ModelInfo, function_named
from tasks.models.weights import Origin
from tasks.models.windows import WindowedViT


def _code_digest(arch: str) -> str:
    """Stands for the file that defines the function, and for all the user's files that its module can import."""
    function, module = inspect.unwrap(function_named(arch)), arch.partition(":")[0]
    own = user_code.digests([module])
    if not user_code.digests([getattr(function, "__module__", None) or ""]):  # it does not lie beside the sweep file
        source = inspect.getsourcefile(function)
        own["installed"] = file_digest(Path(source)) if source else "compiled"
    own |= {file: digest for file, digest in outside_digests([module]).items() if digest != own.get("installed")}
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
    config = {key: value for key, value in origin.config("config.json", download).items() if value is not None}
    if "model_type" in config and "architecture" not in config:
        processor = origin.config("preprocessor_config.json", download)
        try:
            return transformers_layout.describe(
                config, {k: v for k, v in processor.items() if v is not None}, str(origin)
            )
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{origin}'s config files are not as transformers writes them ({error!r}).") from error
    if "architecture" in config and "pretrained_cfg" not in config:  # timm's older layout, with all at the top
        config |= {"pretrained_cfg": dict(config), "label_names": config.get("label_names") or config.get("labels")}
    names = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names") or config.get("id2label")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    return config | {"label_names": names} if names else config


@dataclass(frozen=True)
class _Named:
    """What a model's settings and config files name, before any weights are read."""

    arch: str
    code: str | None
    """The digest of a user's own model's source."""
    config: dict[str, Any]
    """timm's own configuration of the architecture's weights."""
    described: dict[str, Any]
    """The config.json of the folder or repository."""
    origin: Origin | None
    is_timms: bool
    """The weights are those that `config` was written for."""


def _named(model: Model, base: Path, download: bool, given: tuple[Origin, dict[str, Any]] | None) -> _Named:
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
    return _Named(arch, code, config, described, origin, weights == "pretrained" and not described)


def inspect_model(
    model: Model, base: Path, download: bool = False, given: tuple[Origin, dict[str, Any]] | None = None
) -> ModelInfo:
    """Resolve names, fingerprint the weights, and check that they fit. Paths are relative to `base`.

    `given` is weights with their config.json, which stand in for those that the settings name.
    """
    named = _named(model, base, download, given)
    if named.origin is None:
        return _without_weights(model, named)[0]
    try:
        path = named.origin.weights_file(download)
    except MissingInput as missing:
        info = _without_weights(model, named)[0]
        return replace(info, missing=missing, outputs=named.config.get("num_classes") if info.tag else None)
    saved = checkpoints.read_checkpoint(path, model.use_ema, any_ema_key=model.use_ema)
    named = _with_recorded_tag(model, named, saved)
    size_is_open = _stated_size(model, named) is None and not named.is_timms
    info, skeleton = _without_weights(model, named, saved, saved.record.size if size_is_open else None)
    fit = fitting.fitted(saved.tensors, skeleton, str(named.origin), model.use_ema)
    side = fitting.other_resolution(fit.as_saved, skeleton)  # a ViT's position embeddings show its size
    if side and size_is_open and not fitting.other_patch_size(fit.as_saved, skeleton):
        info, skeleton = _without_weights(model, named, saved, (side, side))
        fit = fitting.fitted(saved.tensors, skeleton, str(named.origin), model.use_ema)
    info = _with_file(_with_head_of(info, model, fit, skeleton), model, saved, fit, path)
    info = with_recorded_classes(info, saved.record, [path.parent, base])
    return with_recorded_preprocessing(info, saved.record, named.described, fit.normalisation)


def _with_recorded_tag(model: Model, named: _Named, saved: Checkpoint) -> _Named:
    """timm's train.py takes its default preprocessing from the tag in --model, and so do we if `arch` has none."""
    if saved.record.timm_model and not named.code and not named.is_timms and "." not in str(model.arch):
        with suppress(InputError):
            arch, config = _timm_config(saved.record.timm_model)
            return replace(named, config=config) if arch == named.arch else named
    return named


def _stated_size(model: Model, named: _Named) -> Size | None:
    """The input's size, if the settings or a config.json give it."""
    args = named.described.get("model_args", {}) | model.args
    if model.image_size:
        return size_of(model.image_size)
    if not named.code and "img_size" in args:
        return timm.layers.to_2tuple(args["img_size"])
    configured = named.described.get("pretrained_cfg", {}).get("input_size")
    return tuple(configured[1:]) if configured else None


def _without_weights(
    model: Model, named: _Named, saved: Checkpoint | None = None, own_size: Size | None = None
) -> tuple[ModelInfo, nn.Module]:
    """All that follows from the architecture, and its skeleton. `own_size` is the input that the weights are for."""
    described, code = named.described, named.code
    config = named.config | described.get("pretrained_cfg", {})
    args = described.get("model_args", {}) | model.args
    outputs = args.pop("num_classes", None)
    if not code:
        args.pop("img_size", None)
    usual_size = _stated_size(model, named) or tuple(config.get("input_size", (3, 224, 224))[1:])
    size = own_size or usual_size
    if own_size and max(own_size) > MAX_SIDE:
        raise InputError(f"{named.origin} records an input of over {MAX_SIDE} px, the limit. Give image_size:.")
    notes = [] if size == usual_size else [f"taken from the checkpoint: image_size {size[0]}x{size[1]}"]
    windows = _windows(model, args.pop(SAVED_WINDOWS, [None, None]))
    architecture = Architecture(named.arch, args, size, described.get("norm_eps"), code, *windows)
    if saved and not code and not named.is_timms:
        architecture = with_recorded_options(architecture, saved, config.get("first_conv"), str(named.origin))
        if added := [f"{key}={value}" for key, value in architecture.args.items() if key not in args]:
            notes.append(f"taken from the checkpoint: {', '.join(added)}")

    skeleton, other = architecture.skeleton(7), architecture.skeleton(11).state_dict()
    if isinstance(skeleton, WindowedViT) and skeleton.all_local:
        architecture = replace(architecture, local_blocks=None)
    if code and (strays := user_code.stray_digests()):  # known only now that the model has been built
        architecture = replace(architecture, code=digest_of([code, strays]))
    head_keys = frozenset(key for key, value in skeleton.state_dict().items() if value.shape != other[key].shape)
    if code:
        config = (getattr(skeleton, "pretrained_cfg", None) or getattr(skeleton, "default_cfg", None) or {}) | config
    anatomy = anatomy_of(skeleton, size)
    _check_runs(skeleton, architecture)
    fixed_outputs = _fixed_outputs(architecture) if code and not head_keys else None
    info = ModelInfo(
        architecture,
        named.config.get("tag") if named.is_timms else None,
        Preprocess.from_timm(config) if config.get("mean") or not code else None,
        anatomy,
        head_keys,
        named.origin,
        outputs=fixed_outputs or outputs,
        label_names=tuple(map(str, described.get("label_names") or ())) if named.origin else (),
        notes=tuple(notes),
        allow_chance=model.allow_chance,
        takes_grey=greyscale.takes_grey(skeleton),
        fixed_head=fixed_outputs is not None,
    )
    return info, skeleton


def _fixed_outputs(architecture: Architecture) -> int | None:
    """How many outputs a user's own model gives whatever its `num_classes`. None if that is not so, or not known."""
    counts = set()
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):  # it may run only on a GPU
        for asked in (7, 11):
            answers = architecture.create(asked).float().eval()(torch.zeros(2, 3, *architecture.size))
            if answers.ndim > 2:
                return None
            counts.add(max(answers.numel() // 2, 2))  # one logit is read as two
        return counts.pop() if len(counts) == 1 else None
    return None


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
            if (channels := architecture.args.get("in_chans", 3)) not in (1, 3):
                raise InputError(
                    f"the model has {channels} input channels, and images have 3, or 1 if grey."
                ) from error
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


def _with_head_of(info: ModelInfo, model: Model, fit: fitting.Fitted, skeleton: nn.Module) -> ModelInfo:
    """Checks that the tensors fit the architecture, and learns the size of their head."""
    assert info.origin is not None
    where, asked_for = str(info.origin), model.weights.lower() == "pretrained" and "patch_size" in model.args
    info = replace(info, notes=(*info.notes, *_checked_patches(fit.as_saved, skeleton, info.origin, asked_for)))
    heads = [key for key in sorted(info.head_keys) if key in fit.state]
    if not heads:
        fitting.check_fit(fit.state, skeleton, set(info.head_keys), where)
        unread = transformers_layout.WIDE_HEAD if transformers_layout.has_wide_head(fit.as_saved) else None
        return replace(info, outputs=info.outputs if info.fixed_head else None, unread_head=unread)
    rows = len(fit.state[heads[0]])
    outputs = 2 if rows == 1 else rows
    sized = info.architecture.skeleton(outputs)
    fitting.check_fit(fitting.with_two_outputs(fit.state, sized), sized, set(), where)
    return replace(info, outputs=outputs, one_logit=rows == 1)


def _with_file(info: ModelInfo, model: Model, saved: Checkpoint, fit: fitting.Fitted, path: Path) -> ModelInfo:
    """With all that a worker needs to read the very same tensors: the file's digest, and which of its weights."""
    assert info.origin is not None
    notes, ema_under = info.notes, saved.ema_under or fit.ema_under
    if ema_under and model.use_ema:
        notes += (f"using the EMA weights under '{ema_under}'; use_ema: false takes the others",)
    norm_eps = info.architecture.norm_eps
    if norm_eps is None and any(".layernorm_before." in key for key in saved.tensors):
        norm_eps = 1e-12  # a transformers ViT without its config.json: that library's default
    digest, architecture = checkpoints.digest(path), replace(info.architecture, norm_eps=norm_eps)
    origin = info.origin.pinned(path, digest)
    origin = replace(origin, use_ema=model.use_ema or not ema_under, any_ema_key=saved.has_rare_ema_key)
    return replace(info, architecture=architecture, origin=origin, digest=digest, notes=notes)
