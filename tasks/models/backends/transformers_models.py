"""The back end for the image classifiers of transformers, which runs them with that library's own classes."""

import copy
import inspect
from typing import Any

import torch
from timm.layers import to_2tuple
from torch import nn

from tasks.core.errors import InputError, one_line, suggest
from tasks.core.sizes import Size
from tasks.models.backends.base import Backend, Config, Export, Found
from tasks.models.backends.transformers_export import transformers_export
from tasks.models.checkpoints import State
from tasks.models.greyscale import with_colour_input
from tasks.models.transformers_classifier import TransformersClassifier
from tasks.models.transformers_library import config_object, plain_settings, quietly, with_weights
from tasks.models.weights import Origin


def classifier_name(config: dict[str, Any], where: str) -> str:
    """Return the class that `AutoModelForImageClassification` would choose for a config.json, or raise `InputError`."""
    kind = config["model_type"]
    with quietly() as transformers:
        names = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(kind)
    if names is None and "auto_map" in config:
        raise InputError(
            f"{where} is a '{kind}' model that needs its repository's own code, which masksweep never runs. If you "
            "trust that code, build the model in a function of yours, and give arch: package.module:function."
        )
    if names is None:
        raise InputError(
            f"{where} is a '{kind}' model, for which transformers {transformers.__version__} has no image classifier. "
            "Choose another, or build it with arch: package.module:function."
        )
    if config.get("quantization_config"):
        raise InputError(f"{where} is quantised, and certificates need float32. Give the weights it was made from.")
    choices = [names] if isinstance(names, str) else list(names)
    return next((name for name in config.get("architectures") or () if name in choices), choices[0])


def _call_options(model_class: Any, config: Any, size: Size) -> dict[str, Any]:
    """Return the arguments that a model's `forward` needs for images of this size."""
    trained_size = getattr(getattr(config, "vision_config", config), "image_size", None)
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(model_class.forward).parameters
    is_other_size = trained_size and tuple(to_2tuple(trained_size)) != tuple(size)
    return {"interpolate_pos_encoding": True} if can_interpolate and is_other_size else {}


class TransformersBackend(Backend):
    """Builds a model from the name of its class in transformers, with the settings of its config.json as `args`."""

    name = "transformers"
    packages = ("transformers",)

    def check_arguments(self, args: dict[str, Any], config: Config) -> None:
        """Refuse a key that is not a setting of the model's configuration, which transformers would ignore."""
        known = plain_settings(config_object(config["model_args"]).to_dict()).keys() - {"model_type"}
        unknown = sorted(args.keys() - known - {"num_classes"})
        if unknown:
            name = config["architecture"]
            raise InputError(f"args: {name} has no setting '{unknown[0]}'. {suggest(unknown[0], known)}")

    def pretrained_origin(self, found: Found) -> Origin:
        raise InputError(f"{found.name} needs weights: a checkpoint, or random.")

    def create(self, name: str, args: dict[str, Any], size: Size, outputs: int) -> nn.Module:
        config = config_object(args, num_labels=outputs)
        with quietly() as transformers:
            if not name.isidentifier() or "ForImageClassification" not in name:
                raise InputError(f"{name} is not one of transformers' image classifiers.")
            model = getattr(transformers, name)(config)
            options = _call_options(type(model), config, size)
            return with_colour_input(TransformersClassifier(model, options), size, is_users_own=True)

    def convert(self, state: State, model: nn.Module, where: str) -> State:
        """Rename a checkpoint's tensors as transformers does when it loads them. The head keeps the size that it has.

        A checkpoint without a head comes from pretraining, so it may hold other parts, and lack the final pooling.
        """
        assert isinstance(model, TransformersClassifier)
        wanted = model.state_dict()
        if state.keys() == wanted.keys():
            return state
        head_keys = {key for key in wanted if "classifier" in key.partition(".")[0]}
        head = {key: value for key, value in state.items() if key in head_keys}
        body = {key: value for key, value in state.items() if key not in head}
        try:
            loaded, report = with_weights(type(model.wrapped), copy.deepcopy(model.wrapped.config), body)
        except Exception as error:
            raise InputError(f"{where} does not fit this architecture: {one_line(error)}") from error
        converted = {model.names_in_files.get(key, key): value for key, value in loaded.state_dict().items()}
        for key in (model.names_in_files.get(key, key) for key in report["missing_keys"]):
            is_per_class = key in head_keys and converted[key].shape[:1] == (loaded.config.num_labels,)
            may_be_new = not head and not is_per_class and (key in head_keys or ".pooler." in key)
            if not may_be_new:
                converted.pop(key, None)
        # These stand for the tensors that did not fit, so that the usual check names them.
        for key, shape, _ in report["mismatched_keys"]:
            converted[model.names_in_files.get(key, key)] = torch.empty(shape)
        layer_lists = tuple(f"{name}." for name, module in loaded.named_modules() if isinstance(module, nn.ModuleList))
        for key in report["unexpected_keys"]:
            if head or "classifier" in key or key.startswith(layer_lists):
                converted[key] = torch.empty(0)
        return converted | head

    def base_for_adapter(self, state: State, model: nn.Module, where: str) -> State:
        """Convert the base model first, while it can still be seen to have no head."""
        return self.convert(state, model, where)

    def standard_name(self, key: str, model: nn.Module) -> str:
        assert isinstance(model, TransformersClassifier)
        prefix = f"{model.wrapped.base_model_prefix}."
        return model.names_in_files.get(key, key).removeprefix(prefix)

    def export(self, config: Config, weights: bytes, folder: str) -> Export:
        name, args = config["architecture"], config["model_args"]
        export = transformers_export(args | {"architectures": [name]}, config, folder)
        with quietly() as transformers:
            size = config["pretrained_cfg"]["input_size"][1:]
            if _call_options(getattr(transformers, name), config_object(args), size):
                export.notes.append("At this image size, call it with interpolate_pos_encoding=True. pipeline cannot.")
        return export
