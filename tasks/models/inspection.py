"""Inspects a model while a sweep is planned: finds its architecture and weights, and checks that the two fit.

The checks use skeletons, which are modules on PyTorch's meta device, so that a large model needs no memory here.
"""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from tasks.core import user_code
from tasks.core.errors import InputError, MissingInput
from tasks.core.hashing import digest_of
from tasks.core.sizes import Size, size_of
from tasks.models import checkpoints, greyscale, state_dicts, transformers_layout
from tasks.models.anatomy import anatomy_of
from tasks.models.checkpoints import Checkpoint
from tasks.models.folder_configs import NOTES, UNUSABLE
from tasks.models.loading import WeightFiles
from tasks.models.model import MAX_SIDE, SAVED_WINDOWS, Architecture, Model, ModelInfo
from tasks.models.recorded_settings import with_recorded_classes, with_recorded_options, with_recorded_preprocessing
from tasks.models.resolved_names import ResolvedNames, resolve_names
from tasks.models.state_dicts import MatchedWeights
from tasks.models.vit_heads import TOKEN_AND_MEAN
from tasks.models.weights import Origin
from tasks.models.windows import WindowedViT
from tasks.models.zero_shot import ZeroShot, load_tokenizer

_TEST_CLASS_COUNTS = (7, 11)
"""Two arbitrary class counts. Whatever differs between a model built for each belongs to its head."""


def inspect_model(
    model: Model, base: Path, download: bool = False, given: tuple[Origin, dict[str, Any]] | None = None
) -> ModelInfo:
    """Return a `ModelInfo` for a model in a sweep file, after hashing its weights and checking that they fit it.

    Paths are relative to `base`. `given`, if set, is a pair of a weights location and the content of its config.json,
    to use instead of the weights that `model` names. Weights that are not on this machine are reported in the result's
    `missing`.
    """
    names = resolve_names(model, base, download, given)
    if names.origin is None:
        return _inspect_architecture(model, names)[0]
    try:
        files = WeightFiles.read(replace(names.origin, use_ema=model.use_ema, any_ema_key=model.use_ema), download)
    except MissingInput as missing:
        info = _inspect_architecture(model, names)[0]
        return replace(info, missing=missing, outputs=names.found.defaults.get("num_classes") if info.tag else None)
    info = _inspect_weights(model, _with_recorded_tag(model, names, files.checkpoint), files, base)
    if model.zero_shot:
        assert names.folder is not None
        source = replace(files.origin, adapter=None) if names.folder.location == files.origin.location else names.folder
        if not any("text_model." in key for key in files.checkpoint.tensors):
            raise InputError(f"zero_shot needs a text tower, and {files.origin} has none. Remove zero_shot.")
        load_tokenizer(source, download)
        return replace(info, zero_shot=ZeroShot(model.zero_shot, source))
    if info.unread_head and names.backend.follows_timm_options and not info.architecture.windows:
        return _with_wide_head(model, names, files, base, info)
    return info


def _inspect_weights(model: Model, names: ResolvedNames, files: WeightFiles, base: Path) -> ModelInfo:
    """Return a `ModelInfo` for an architecture with the weights that were read for it."""
    saved = files.checkpoint
    size_is_open = _stated_size(model, names) is None and not names.uses_default_weights
    info, skeleton = _inspect_architecture(model, names, saved, saved.record.size if size_is_open else None)
    weights = files.matched_to(names.backend, skeleton)
    side = state_dicts.mismatched_resolution(weights.as_saved, skeleton)  # a ViT's position embeddings show its size
    if side and size_is_open and not state_dicts.mismatched_patch_size(weights.as_saved, skeleton):
        info, skeleton = _inspect_architecture(model, names, saved, (side, side))
        weights = files.matched_to(names.backend, skeleton)
    info = _with_head_size(info, model, weights, skeleton)
    info = _with_pinned_file(info, model, files, weights)
    info = with_recorded_classes(info, saved.record, [files.path.parent, base])
    return with_recorded_preprocessing(info, saved.record, names.folder_config, weights.normalisation)


def _with_wide_head(model: Model, names: ResolvedNames, files: WeightFiles, base: Path, bare: ModelInfo) -> ModelInfo:
    """Inspect a converted DINOv2 again, now with transformers' classifier. Training still starts from `bare`."""
    stated = names.folder_config.get("pretrained_cfg", {}) | {"resizer": "transformers"}
    names = replace(names, folder_config=names.folder_config | {"pretrained_cfg": stated})
    wide = model.model_copy(update={"args": model.args | {TOKEN_AND_MEAN: True}})
    return replace(_inspect_weights(wide, names, files, base), for_training=bare)


def _with_recorded_tag(model: Model, names: ResolvedNames, saved: Checkpoint) -> ResolvedNames:
    """Return `names` with timm's default settings for the pretrained variant that a checkpoint says it was made from.

    timm's train.py records the model's name in its checkpoints. That name may end in a tag, like `a1_in1k` in
    `resnet50.a1_in1k`, which decides the default preprocessing. Nothing changes if the sweep file's `arch` has a tag of
    its own or is another architecture.
    """
    is_open = "." not in str(model.arch) and not names.uses_default_weights
    if saved.record.timm_model and names.backend.follows_timm_options and is_open:
        with suppress(InputError):
            recorded = names.backend.look_up(saved.record.timm_model)
            if recorded.name == names.found.name:
                return replace(names, found=recorded)
    return names


def _stated_size(model: Model, names: ResolvedNames) -> Size | None:
    """Return the model's input size if its settings or a config.json give one, and otherwise None."""
    args = names.folder_config.get("model_args", {}) | model.args
    if model.image_size:
        return size_of(model.image_size)
    if names.backend.follows_timm_options and "img_size" in args:
        return timm.layers.to_2tuple(args["img_size"])
    configured = names.folder_config.get("pretrained_cfg", {}).get("input_size")
    return tuple(configured[1:]) if configured else None


def _inspect_architecture(
    model: Model, names: ResolvedNames, saved: Checkpoint | None = None, trained_size: Size | None = None
) -> tuple[ModelInfo, nn.Module]:
    """Build a model without its weights, and return a `ModelInfo` that describes it, together with that empty model.

    `saved` is the checkpoint, if there is one, and supplies the architecture options that it was trained with.
    `trained_size`, if given, replaces the default input size.
    """
    backend = names.backend
    config = names.found.defaults | names.folder_config.get("pretrained_cfg", {})
    args = names.folder_config.get("model_args", {}) | model.args
    outputs = args.pop("num_classes", None)
    if backend.follows_timm_options:
        args.pop("img_size", None)

    default_size = _stated_size(model, names) or tuple(config.get("input_size", (3, 224, 224))[1:])
    size = trained_size or default_size
    if trained_size and max(trained_size) > MAX_SIDE:
        raise InputError(f"{names.origin} records an input of over {MAX_SIDE} px, the limit. Give image_size:.")
    notes = list(names.folder_config.get(NOTES, ())) if names.origin else []
    if size != default_size:
        notes.append(f"taken from the checkpoint: image_size {size[0]}x{size[1]}")

    windows, local_blocks = _window_settings(model, args.pop(SAVED_WINDOWS, [None, None]))
    norm_eps = names.folder_config.get("norm_eps")
    architecture = Architecture(
        names.found.name, args, size, norm_eps, names.found.code, windows, local_blocks, backend.name
    )
    if saved and backend.follows_timm_options and not names.uses_default_weights:
        architecture = with_recorded_options(architecture, saved, config.get("first_conv"), str(names.origin))
        added = [f"{key}={value}" for key, value in architecture.args.items() if key not in args]
        if added:
            notes.append(f"taken from the checkpoint: {', '.join(added)}")

    skeleton, with_other_head = (architecture.skeleton(count) for count in _TEST_CLASS_COUNTS)
    other_state = with_other_head.state_dict()
    head_keys = frozenset(key for key, value in skeleton.state_dict().items() if value.shape != other_state[key].shape)
    if isinstance(skeleton, WindowedViT) and skeleton.all_local:
        architecture = replace(architecture, local_blocks=None)
    if backend.runs_users_code:
        strays = user_code.stray_digests()  # the user's files that building the model has imported by indirect means
        if strays:
            architecture = replace(architecture, code=digest_of([architecture.code, strays]))

    anatomy = anatomy_of(skeleton, size)
    _check_runs(skeleton, architecture)
    fixed_outputs = _fixed_outputs(architecture) if backend.runs_users_code and not head_keys else None
    info = ModelInfo(
        architecture=architecture,
        tag=names.found.defaults.get("tag") if names.uses_default_weights else None,
        preprocess=backend.preprocessing(config, skeleton),
        anatomy=anatomy,
        head_keys=head_keys,
        origin=names.origin,
        outputs=fixed_outputs or outputs,
        label_names=tuple(map(str, names.folder_config.get("label_names") or ())) if names.origin else (),
        notes=tuple(notes),
        allow_chance=model.allow_chance,
        takes_grey=greyscale.takes_grey(skeleton),
        unusable_preprocessing=names.folder_config.get(UNUSABLE, {}) if names.origin else {},
        fixed_head=fixed_outputs is not None,
    )
    return info, skeleton


def _fixed_outputs(architecture: Architecture) -> int | None:
    """Return the number of outputs of a user's own model that ignores `num_classes`.

    The result is None if the model does follow `num_classes`, or cannot be run here.
    """
    counts = set()
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):  # it may run only on a GPU
        for asked in _TEST_CLASS_COUNTS:
            answers = architecture.create(asked).float().eval()(torch.zeros(2, 3, *architecture.size))
            if answers.ndim > 2:
                return None
            counts.add(max(answers.numel() // 2, 2))  # one logit is read as two
        return counts.pop() if len(counts) == 1 else None
    return None


def _window_settings(model: Model, saved: list[Any]) -> tuple[str | None, int | None]:
    """Return `windows` and `local_blocks` from the model's settings, or else as the model was saved with them."""
    windows = model.windows or saved[0]
    local_blocks = saved[1] if model.local_blocks is None else model.local_blocks
    if windows is None and local_blocks is not None:
        raise InputError("local_blocks needs windows. Add windows:, like 14x2.")
    return windows, local_blocks


def _check_runs(skeleton: nn.Module, architecture: Architecture) -> None:
    """Check that the architecture accepts its input size, so that a wrong size is refused before Ray starts."""
    device = next(skeleton.parameters(), torch.empty(0)).device
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            skeleton(torch.empty(1, 3, *architecture.size, device=device))
    except Exception as error:
        if "meta" in str(error).lower():  # the skeleton ran until it needed real values
            return
        channels = architecture.args.get("in_chans", 3)
        if channels not in (1, 3):
            raise InputError(f"the model has {channels} input channels, and images have 3, or 1 if grey.") from error
        height, width = architecture.size
        raise InputError(
            f"{architecture.name} cannot take a 3x{height}x{width} input: {error}. Check image_size:."
        ) from error


def _resampling_notes(saved: checkpoints.State, skeleton: nn.Module, origin: Origin, asked_for: bool) -> list[str]:
    """Return messages that warn the user if a ViT's saved weights were made for another patch size or input size.

    timm resamples the embeddings to fit without saying so. A different patch size raises `InputError` instead, unless
    `asked_for` says that the user chose it.
    """
    patch_size = state_dicts.mismatched_patch_size(saved, skeleton)
    if patch_size:
        if not asked_for:
            raise InputError(
                f"{origin} is for patches of {patch_size} px, so the shapes differ from this architecture's. Name the "
                f"correct arch:, or set args: {{patch_size: {patch_size}}}."
            )
        return [f"the weights' patches of {patch_size} px are resampled, so the model needs training"]
    side = state_dicts.mismatched_resolution(saved, skeleton)
    if side:
        return [
            f"the weights are for {side} px, so their position embeddings are resampled; image_size: {side} avoids that"
        ]
    return []


def _with_head_size(info: ModelInfo, model: Model, weights: MatchedWeights, skeleton: nn.Module) -> ModelInfo:
    """Check that a checkpoint's tensors fit the architecture, and return `info` with the size of their head."""
    assert info.origin is not None
    where = str(info.origin)
    asks_for_patch_size = model.weights.lower() == "pretrained" and "patch_size" in model.args
    notes = _resampling_notes(weights.as_saved, skeleton, info.origin, asks_for_patch_size)
    info = replace(info, notes=(*info.notes, *notes))
    saved_head_keys = [key for key in sorted(info.head_keys) if key in weights.state]
    if not saved_head_keys:
        state_dicts.check_fit(weights.state, skeleton, set(info.head_keys), where)
        unread = transformers_layout.WIDE_HEAD if transformers_layout.has_wide_head(weights.as_saved) else None
        return replace(info, outputs=info.outputs if info.fixed_head else None, unread_head=unread)
    rows = len(weights.state[saved_head_keys[0]])
    outputs = 2 if rows == 1 else rows
    sized = info.architecture.skeleton(outputs)
    state_dicts.check_fit(state_dicts.with_two_outputs(weights.state, sized), sized, set(), where)
    return replace(info, outputs=outputs, one_logit=rows == 1)


def _with_pinned_file(info: ModelInfo, model: Model, files: WeightFiles, weights: MatchedWeights) -> ModelInfo:
    """Return `info` with the details that let every worker load exactly the weights that were inspected.

    These are the file's digest, a fixed revision of its source, and whether to use its EMA (moving average) weights.
    """
    saved = files.checkpoint
    notes = info.notes
    ema_under = saved.ema_under or weights.ema_under
    if ema_under and model.use_ema:
        notes += (f"using the EMA weights under '{ema_under}'; use_ema: false takes the others",)
    architecture = info.architecture
    is_converted = any(".layernorm_before." in key for key in saved.tensors.keys() - weights.state.keys())
    if architecture.norm_eps is None and is_converted and "pos_embed" in weights.state:
        # This is a transformers ViT without its config.json, so it gets that library's default.
        architecture = replace(architecture, norm_eps=1e-12)
    origin = replace(files.origin, use_ema=model.use_ema or not ema_under, any_ema_key=saved.has_rare_ema_key)
    return replace(info, architecture=architecture, origin=origin, digest=files.digest, notes=notes)
