"""Converts the vision tower of a CLIP or SigLIP checkpoint in transformers' layout to timm's ViT.

As a timm ViT, it can drop tokens and has the same fast paths as any other.
"""

import re
from typing import Any

import torch

from tasks.core.errors import InputError
from tasks.models.checkpoints import State
from tasks.models.transformers_library import config_object
from tasks.models.vit_heads import EMBEDDING, UnitEmbedding

_ARCHITECTURES = {"clip": "vit_base_patch16_clip_224", "siglip": "vit_base_patch16_siglip_224"}
_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_RENAMES = (
    (r"^visual_projection\.", "fc_norm.projection."),
    (r"^vision_model\.", ""),
    (r"^embeddings\.class_embedding", "cls_token"),
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^embeddings\.patch_embedding\.", "patch_embed.proj."),
    (r"^pre_layrnorm\.", "norm_pre."),
    (r"^post_layernorm\.", "norm."),
    (r"^encoder\.layers\.", "blocks."),
    (r"\.layer_norm(\d)\.", r".norm\1."),
    (r"\.self_attn\.out_proj\.", ".attn.proj."),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj\.", "attn_pool.proj."),
    (r"^head\.layernorm\.", "attn_pool.norm."),
    (r"^head\.", "attn_pool."),
)


def describe(config: dict[str, Any], where: str) -> dict[str, Any]:
    """Describe a CLIP's or SigLIP's vision tower as the config.json of a timm ViT. `where` names it in errors."""
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES:
        raise InputError(f"zero_shot needs a CLIP or SigLIP model in transformers' layout, and {where} is not one.")
    whole = config_object(config)
    vision = whole.vision_config
    if vision.hidden_act not in _ACTIVATIONS or not getattr(vision, "vision_use_head", True):
        raise InputError(f"{where} has an activation or a pooling that zero_shot cannot run. Choose another model.")
    args = {
        "patch_size": vision.patch_size,
        "embed_dim": vision.hidden_size,
        "depth": vision.num_hidden_layers,
        "num_heads": vision.num_attention_heads,
        "mlp_ratio": (vision.intermediate_size + 0.5) / vision.hidden_size,  # timm rounds the width down
        "act_layer": _ACTIVATIONS[vision.hidden_act],
        EMBEDDING: whole.projection_dim if kind == "clip" else 0,
    }
    return {
        "architecture": _ARCHITECTURES[kind],
        "model_args": args,
        "norm_eps": vision.layer_norm_eps,
        "pretrained_cfg": {"input_size": [3, vision.image_size, vision.image_size]},
    }


def matches(state: State, model: Any) -> bool:
    """Tell whether a state dict is a CLIP's or a SigLIP's, and `model` a ViT that `describe` has asked for."""
    is_tower = isinstance(getattr(model, "fc_norm", None), UnitEmbedding)
    return is_tower and "vision_model.embeddings.patch_embedding.weight" in state


def rename(state: State, model: Any) -> State:
    """Return the tensors of the vision tower, under the names and in the shapes of the timm `model`."""
    out = {}
    for key, value in state.items():
        if key.startswith(("vision_model.", "visual_projection.")) and not key.endswith("position_ids"):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            out[key] = value
    for key in [key for key in out if ".self_attn.q_proj." in key]:
        parts = [out.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        out[key.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
    out["pos_embed"] = out["pos_embed"][None]
    if "cls_token" in out:
        out["cls_token"] = out["cls_token"].view(1, 1, -1)
    if "attn_pool.latent" in out:
        for part in ("weight", "bias"):
            packed = out.pop(f"attn_pool.attention.in_proj_{part}")
            out[f"attn_pool.q.{part}"], out[f"attn_pool.kv.{part}"] = packed.split(
                [model.embed_dim, 2 * model.embed_dim]
            )
    return out
