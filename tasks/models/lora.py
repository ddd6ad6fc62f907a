"""Merges a LoRA adapter, as PEFT's `save_pretrained` writes it, into the tensors of its base model."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import StrictFloat, TypeAdapter, ValidationError

from tasks.core.errors import InputError, some
from tasks.models.checkpoints import State

CONFIG_FILE = "adapter_config.json"
_MERGE_IT = "Merge it with PEFT's merge_and_unload(), and save the result."
_PARTS = re.compile(
    r"(?P<layer>.+)\.(?P<part>lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_magnitude_vector)(\.weight)?"
)
_KNOWN_SWITCHES = {"use_rslora", "use_dora"}
_OTHER_VARIANTS = ("layer_replication", "target_parameters", "alora_invocation_tokens")
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""


def check_adapter_config(config: dict[str, Any], where: str) -> None:
    """Raise `InputError` unless the adapter is a LoRA whose effect is a plain addition to its base model's weights."""
    if not config:
        raise InputError(f"{where} is an adapter without its {CONFIG_FILE}. Put that file beside its weights.")
    if str(config.get("peft_type")).upper() != "LORA":
        raise InputError(f"{where} is a PEFT adapter of the type {config.get('peft_type')}, not LoRA. {_MERGE_IT}")
    variants = [key for key, value in config.items() if value and key.startswith("use_") and key not in _KNOWN_SWITCHES]
    variants += [key for key in _OTHER_VARIANTS if config.get(key)]
    if config.get("init_lora_weights", True) not in _HARMLESS_STARTS:
        variants.append(f"init_lora_weights: {config['init_lora_weights']}")
    if variants:
        raise InputError(f"{where} is a LoRA adapter with {some(variants)}, which cannot be merged here. {_MERGE_IT}")
    try:
        TypeAdapter(StrictFloat).validate_python(config.get("lora_alpha", 8))
        TypeAdapter(dict[re.Pattern[str], StrictFloat]).validate_python(config.get("alpha_pattern") or {})
    except ValidationError as error:
        raise InputError(
            f"lora_alpha or alpha_pattern in {where}'s {CONFIG_FILE} is damaged. Save it again."
        ) from error


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's settings and tensors. `where` names it in error messages."""

    config: dict[str, Any]
    tensors: State
    where: str

    def identity(self) -> list[Any]:
        """Return the settings that decide what the adapter's tensors do, for the id of a stored result."""
        return [self.config.get(key) or None for key in ("lora_alpha", "alpha_pattern", "use_rslora")]

    def _scale(self, layer: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))

    def _adapted(self, weight: torch.Tensor, parts: State, scale: float) -> torch.Tensor:
        """Return a linear or convolution layer's weight with the product of its two LoRA matrices added."""
        change = parts["lora_B.weight"].flatten(1) @ parts["lora_A.weight"].flatten(1)
        weight = weight.float() + scale * change.view(len(change), *parts["lora_A.weight"].shape[1:])
        if "lora_magnitude_vector" not in parts:
            return weight
        lengths = parts["lora_magnitude_vector"].flatten() / weight.flatten(1).norm(dim=1)  # DoRA
        return weight * lengths.view(-1, *[1] * (weight.ndim - 1))

    def merged_into(self, base: State, standard_name: Callable[[str], str]) -> State:
        """Return the base model's tensors with this adapter applied, and with any whole layers that it holds.

        `standard_name` makes the names of one tensor equal, since the two may come from different library versions.
        """
        merged = dict(base)
        in_base = {standard_name(key): key for key in base}
        layers: dict[str, State] = {}
        for key, value in self.tensors.items():
            if ".original_module." in key:  # the unused original of a layer that was trained whole
                continue
            key = re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.", "", key)
            found = _PARTS.fullmatch(key)
            if found:
                layers.setdefault(found["layer"], {})[found["part"]] = value.float()
            elif "lora_" in key:
                raise InputError(f"{self.where} holds {key}, which cannot be merged here. {_MERGE_IT}")
            else:  # a layer that was trained whole, such as the head
                merged[in_base.get(standard_name(key), key)] = value
        for layer, parts in layers.items():
            try:
                weight = in_base[standard_name(f"{layer}.weight")]
                scale = self._scale(layer, len(parts["lora_A.weight"]))
                adapted = self._adapted(merged[weight], parts, scale)
                merged[weight] = adapted.view_as(merged[weight])
                if "lora_B.bias" in parts:
                    bias = in_base[standard_name(f"{layer}.bias")]
                    merged[bias] = merged[bias].float() + scale * parts["lora_B.bias"]
            except (KeyError, RuntimeError) as error:
                raise InputError(
                    f"{self.where} adapts {layer}, which its base model lacks or has in another shape. Give the model "
                    "that it was trained on as arch:, and the adapter as weights:."
                ) from error
        return merged
