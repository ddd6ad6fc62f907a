"""The back end for timm's models. It also runs the transformers models that are converted to timm's ViT."""

import inspect
import sys
from typing import Any

import safetensors.torch
import timm
from timm.models import VisionTransformer, get_pretrained_cfg, split_model_name_tag
from torch import nn

from tasks.core.errors import InputError, suggest
from tasks.core.sizes import Size
from tasks.data.preprocess import Preprocess
from tasks.models import clip_layout, transformers_layout
from tasks.models.backends.base import Backend, Config, Export, Found
from tasks.models.backends.transformers_export import export_in_subfolder
from tasks.models.checkpoints import State
from tasks.models.greyscale import with_colour_input
from tasks.models.vit_heads import OWN_ARGUMENT_PREFIX, with_own_pooling
from tasks.models.weights import Origin
from tasks.models.windows import WindowedViT


def is_timm_name(arch: str) -> bool:
    """Tell whether timm has an architecture of this name, or once had."""
    return bool(timm.is_model(arch) or arch in timm.models.get_deprecated_models())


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


def converted_for_timm(state: State, model: nn.Module, where: str) -> State:
    """Rename and resize a checkpoint's tensors for `model`, with timm's own conversions for that architecture."""
    module = sys.modules[(VisionTransformer if isinstance(model, WindowedViT) else type(model)).__module__]
    convert = getattr(module, "checkpoint_filter_fn", None) or getattr(module, "_filter_fn", None)
    try:
        if transformers_layout.matches(state):
            state = transformers_layout.rename(state, model)
        elif clip_layout.matches(state, model):
            state = clip_layout.rename(state, model)
        if convert is None or not module.__name__.startswith("timm."):
            return state
        return dict(convert(state, model) if len(inspect.signature(convert).parameters) > 1 else convert(state))
    except Exception as error:
        raise InputError(f"{where} does not fit this architecture ({error!r}). Check arch: and args:.") from error


def _takes_size(name: str) -> bool:
    """Tell whether timm must be given the input size when it creates the model, as it must for a ViT."""
    config = get_pretrained_cfg(name)
    return bool(config and config.fixed_input_size)


class TimmBackend(Backend):
    """Builds a model with `timm.create_model`."""

    name = "timm"
    is_named_in_ids = False
    supports_channels_last = True
    follows_timm_options = True

    def look_up(self, arch: str) -> Found:
        return Found(*look_up_in_timm(arch))

    def pretrained_origin(self, found: Found) -> Origin:
        if found.defaults.get("hf_hub_id"):
            return Origin("hub", found.defaults["hf_hub_id"].rstrip("/"), found.defaults.get("hf_hub_filename"))
        if found.defaults.get("url"):
            return Origin("url", found.defaults["url"])
        raise InputError(f"timm has no pretrained weights for {found.name}. Give weights: a checkpoint, or random.")

    def create(self, name: str, args: dict[str, Any], size: Size, outputs: int) -> nn.Module:
        own = {key: value for key, value in args.items() if key.startswith(OWN_ARGUMENT_PREFIX)}
        for_timm = {key: value for key, value in args.items() if key not in own}
        sized: dict[str, Any] = {"img_size": size} if _takes_size(name) else {}
        model = timm.create_model(name, num_classes=outputs, **(sized | for_timm))
        return with_colour_input(with_own_pooling(model, own), size, is_users_own=False)

    def convert(self, state: State, model: nn.Module, where: str) -> State:
        return converted_for_timm(state, model, where)

    def standard_name(self, key: str, model: nn.Module) -> str:
        return transformers_layout.timm_name(key)

    def preprocessing(self, config: Config, model: nn.Module) -> Preprocess:
        return Preprocess.from_timm(config)

    def saved_args(self, name: str, args: dict[str, Any], size: Size) -> dict[str, Any]:
        return args | ({"img_size": size} if _takes_size(name) else {})

    def export(self, config: Config, weights: bytes, folder: str) -> Export:
        """Say how timm loads the folder, and give a ViT or DINOv2 from transformers its own layout back as well."""
        export = Export()
        original = transformers_layout.original_config(config)
        if original:
            state = transformers_layout.original_state(safetensors.torch.load(weights), original["model_type"])
            export = export_in_subfolder(original, config, safetensors.torch.save(state, {"format": "pt"}), folder)
        has_own_layers = any(key.startswith(OWN_ARGUMENT_PREFIX) for key in config["model_args"])
        if not has_own_layers and Preprocess.from_timm(config["pretrained_cfg"]).suits_timm:
            export.calls.append(f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)")
        return export
