"""ViT and DINOv2 checkpoints in the layout of the transformers library, renamed into timm's modules."""

import re
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed

from tasks.core.errors import InputError

_RENAMES = (
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
)
_ARCHITECTURES = {"vit": "vit_base_patch16_224.orig_in21k_ft_in1k", "dinov2": "vit_small_patch14_dinov2.lvd142m"}


def matches(state: dict[str, torch.Tensor]) -> bool:
    return any(key.endswith("embeddings.patch_embeddings.projection.weight") for key in state)


def rename(state: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    out = {}
    for key, value in state.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(("pooler.", "embeddings.mask_token")):
            out[key] = value
    for key in [key for key in out if ".attention.attention.query." in key]:
        parts = [out.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        out[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    # transformers resizes position embeddings without antialiasing, and timm with it.
    out["pos_embed"] = resample_abs_pos_embed(out["pos_embed"], model.patch_embed.grid_size, antialias=False)
    return out


def describe(config: dict[str, Any], processor: dict[str, Any], where: str) -> dict[str, Any]:
    """The timm architecture, arguments and preprocessing for a transformers config.json."""
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES or config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
        raise InputError(
            f"{where} is a transformers '{kind}' model, and only plain ViT and DINOv2 can be read in that layout. "
            "Use its timm counterpart, or bring it with arch: package.module:function."
        )
    if "image_mean" not in processor and processor.get("do_normalize", True):
        processor = {**processor, "image_mean": None, "image_std": None}
    width = config["hidden_size"]
    args = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or config["intermediate_size"] / width,
        "qkv_bias": config.get("qkv_bias", True),
    }
    normalises = processor.get("do_normalize", True)
    side = config["image_size"]
    data = {
        "mean": processor["image_mean"] if normalises else [0] * 3,
        "std": processor["image_std"] if normalises else [1] * 3,
    }
    if processor.get("do_center_crop") and isinstance(processor.get("crop_size"), dict):
        side = processor["crop_size"]["height"]
        data["crop_pct"] = side / (processor["size"].get("shortest_edge") or processor["size"]["height"])
    return {
        "architecture": _ARCHITECTURES[kind],
        "model_args": args,
        "label_names": [name for _, name in sorted(config.get("id2label", {}).items(), key=lambda item: int(item[0]))],
        "norm_eps": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        "pretrained_cfg": {key: value for key, value in data.items() if value is not None}
        | {"input_size": [3, side, side]},
    }
