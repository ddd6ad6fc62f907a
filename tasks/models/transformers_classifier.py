"""`TransformersClassifier`, which makes one of transformers' image classifiers a function from images to logits."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tasks.models.wrapper import Wrapper

_BLOCK = re.compile(r".*?\.\d+(?=\.)(?:\.\w+\.\d+(?=\.))?")
"""The start of a parameter's name up to its block, as in encoder.layer.3 or encoder.stages.1.layers.0."""


def _names_in_files(model: Any) -> dict[str, str]:
    """Return the name that `save_pretrained` gives to each tensor whose name in memory is another."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    saved = {id(tensor): key for key, tensor in revert_weight_conversion(model, dict(state)).items()}
    return {key: saved[id(tensor)] for key, tensor in state.items() if saved.get(id(tensor), key) != key}


def _rename(state: dict[str, Any], prefix: str, names: dict[str, str]) -> None:
    """Rename the keys of a state dict that start with `prefix`, in place and keeping their order."""
    own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({prefix + names.get(key, key): value for key, value in own.items()})


def _to_names_in_files(module: "TransformersClassifier", state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, module.names_in_files)


def _to_names_in_memory(module: "TransformersClassifier", state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, {saved: key for key, saved in module.names_in_files.items()})


class TransformersClassifier(Wrapper):
    """Runs a model of transformers' on images [N, 3, H, W], and returns its logits. It takes over the model's layers.

    Its state dict has the names that `save_pretrained` writes. Those stay the same from one version of transformers to
    the next, unlike the names in memory.
    """

    def __init__(self, model: nn.Module, options: dict[str, Any] | None = None) -> None:
        super().__init__(model)
        self.names_in_files = _names_in_files(model)
        self._options = options or {}
        self.register_state_dict_post_hook(_to_names_in_files)
        self.register_load_state_dict_pre_hook(_to_names_in_memory)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.wrapped.forward(images, **self._options).logits
        return logits

    def get_classifier(self) -> tuple[nn.Module, ...]:
        """Return the modules of the head, for `freeze: backbone`."""
        return tuple(module for name, module in self.named_children() if "classifier" in name)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return a function that numbers a parameter's layer from the input, for `layer_decay`. Each block is one."""
        layers = {}
        layer, last_block = 0, None
        for name, _ in self.named_parameters():
            found = _BLOCK.match(name)
            block = "head" if "classifier" in name.partition(".")[0] else found and found[0]
            if block and block != last_block:
                layer, last_block = layer + 1, block
            layers[name] = layer
        return layers.__getitem__
