"""Converts ViT and DINOv2 checkpoints and config files from the transformers library's layout to timm's, and back."""

import math
import re
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed

from tasks.models.vit_heads import TOKEN_AND_MEAN, TokenAndMean

_RENAMES = (
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"\.attention\.q_proj\.", ".attention.attention.query."),  # the names in memory since transformers 5
    (r"\.attention\.k_proj\.", ".attention.attention.key."),
    (r"\.attention\.v_proj\.", ".attention.attention.value."),
    (r"\.attention\.o_proj\.", ".attn.proj."),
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
# Pillow's resampling filters by number. 5 is the Hamming filter, for which bilinear stands in.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "bilinear"}
WIDE_HEAD = (
    "the weights' head is transformers' DINOv2 classifier, which takes the patches' mean too, and is used only without "
    "training or windows"
)


def matches(state: dict[str, torch.Tensor]) -> bool:
    """Return whether a state dict is that of a ViT or DINOv2 in the transformers library's layout."""
    return any(key.endswith("embeddings.patch_embeddings.projection.weight") for key in state)


def has_wide_head(state: dict[str, torch.Tensor]) -> bool:
    """Return whether a DINOv2 state dict has transformers' classifier, which is too wide for timm's model to load."""
    token = state.get("dinov2.embeddings.cls_token", state.get("embeddings.cls_token"))
    head = state.get("classifier.weight")
    return token is not None and head is not None and head.shape[-1] == 2 * token.shape[-1]


def timm_name(key: str) -> str:
    """Return timm's name for a tensor of transformers' ViT or DINOv2. Queries, keys and values are not yet joined."""
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def rename(state: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Convert a transformers state dict to the names of the timm `model`, without the tensors that timm lacks."""
    unused: tuple[str, ...] = ("pooler.", "embeddings.mask_token")
    if has_wide_head(state) and not isinstance(getattr(model, "attn_pool", None), TokenAndMean):
        unused += ("head.",)
    out = {timm_name(key): value for key, value in state.items() if not timm_name(key).startswith(unused)}
    for key in [key for key in out if ".attention.attention.query." in key]:
        parts = [out.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        out[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    # transformers resizes position embeddings without antialiasing, and timm with it.
    out["pos_embed"] = resample_abs_pos_embed(out["pos_embed"], model.patch_embed.grid_size, antialias=False)
    return out


def _normalisation(processor: dict[str, Any]) -> dict[str, Any]:
    """Combine an image processor's rescaling and normalisation into one mean and std for pixels from 0 to 1.

    A value that the processor's config does not state is left out.
    """
    stated = {"mean": processor.get("image_mean"), "std": processor.get("image_std")}
    if not processor.get("do_normalize", True):
        stated = {"mean": 0, "std": 1}
    values = {key: value if isinstance(value, list) else [value] for key, value in stated.items() if value is not None}
    white = 255 * processor.get("rescale_factor", 1 / 255)
    if not processor.get("do_rescale", True):
        # No rescaling, together with a mean like 0.5, shows that the processor was given pixels from 0 to 1.
        is_scaled = processor.get("do_normalize", True) and max(values.get("mean", [0]) + values.get("std", [])) <= 1
        white = 1 if is_scaled else 255
    if math.isclose(white, 1, rel_tol=1e-4):
        return values
    return {key: [number / white for number in numbers] for key, numbers in values.items()}


def _sides(size: int | list[int] | dict[str, int]) -> list[int]:
    """Return [height, width] from any of the forms in which transformers writes an image size."""
    if isinstance(size, dict):
        return [size["shortest_edge"]] * 2 if size.get("shortest_edge") else [size["height"], size["width"]]
    return size if isinstance(size, list) else [size, size]


def _geometry(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """Translate the resizing and cropping in a transformers image processor's config into timm's settings.

    If `processor` is empty, the result holds only the input size, which is taken from the model's `config`.
    """
    if not processor:
        return {"input_size": [3, *_sides(config["image_size"])]}
    is_vit = config["model_type"] == "vit"  # ViT's and DINOv2's processors have different defaults
    size = processor.get("size") or config["image_size"]
    resized = kept = _sides(size)
    if processor.get("do_center_crop") and processor.get("crop_size"):
        kept = _sides(processor["crop_size"])
    squashes = not size.get("shortest_edge") if isinstance(size, dict) else is_vit
    return {
        "input_size": [3, *kept],
        "crop_pct": kept[0] / resized[0],
        "crop_mode": "squash" if squashes else "center",
        "interpolation": _FILTERS[processor.get("resample", 2 if is_vit else 3)],
    }


def label_names(config: dict[str, Any]) -> list[str]:
    """Return the class name of each output, from a transformers config.json."""
    return [name for _, name in sorted((config.get("id2label") or {}).items(), key=lambda item: int(item[0]))]


def can_convert(config: dict[str, Any]) -> bool:
    """Tell whether a transformers config.json is that of a plain ViT or DINOv2."""
    is_plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    return config.get("model_type") in _ARCHITECTURES and is_plain


def describe(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """Translate the config.json and image processor's config of a plain ViT or DINOv2 into timm's config.json."""
    kind = config["model_type"]
    width = config["hidden_size"]
    args = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or config["intermediate_size"] / width,
        "qkv_bias": config.get("qkv_bias", True),
    }
    if config.get("num_channels", 3) != 3:
        args["in_chans"] = config["num_channels"]
    return {
        "architecture": _ARCHITECTURES[kind],
        "model_args": args,
        "label_names": label_names(config),
        "norm_eps": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        "pretrained_cfg": _normalisation(processor) | _geometry(config, processor),
    }


# The way back, for saved models

_CLASSES = {"vit": "ViTForImageClassification", "dinov2": "Dinov2ForImageClassification"}
_STATED_ARGUMENTS = {"patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias"}
_HARMLESS_ARGUMENTS = {"img_size", "in_chans", "drop_rate", "drop_path_rate", TOKEN_AND_MEAN}
_RENAMES_BACK = (
    (r"^cls_token", "embeddings.cls_token"),
    (r"^pos_embed", "embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^blocks\.", "encoder.layer."),
    (r"\.attn\.proj\.", ".attention.output.dense."),
    (r"\.ls(\d)\.gamma", r".layer_scale\1.lambda1"),
    (r"^norm\.", "layernorm."),
)
_VIT_RENAMES_BACK = (
    (r"\.norm1\.", ".layernorm_before."),
    (r"\.norm2\.", ".layernorm_after."),
    (r"\.mlp\.fc1\.", ".intermediate.dense."),
    (r"\.mlp\.fc2\.", ".output.dense."),
)


def original_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return transformers' config.json for a saved model, if it is a ViT or DINOv2 that was converted from there."""
    args = config["model_args"]
    kinds = {name.partition(".")[0]: kind for kind, name in _ARCHITECTURES.items()}
    kind = kinds.get(config["architecture"])
    has_own_layers = args.keys() - _HARMLESS_ARGUMENTS != _STATED_ARGUMENTS
    _, height, width = config["pretrained_cfg"]["input_size"]
    if kind is None or config["norm_eps"] is None or has_own_layers or (kind == "dinov2" and height != width):
        return None
    original = {
        "model_type": kind,
        "architectures": [_CLASSES[kind]],
        "image_size": height if height == width else [height, width],
        "patch_size": args["patch_size"],
        "num_channels": args.get("in_chans", 3),
        "hidden_size": args["embed_dim"],
        "num_hidden_layers": args["depth"],
        "num_attention_heads": args["num_heads"],
        "qkv_bias": args["qkv_bias"],
        "layer_norm_eps": config["norm_eps"],
    }
    if kind == "vit":
        return original | {"intermediate_size": int(args["embed_dim"] * args["mlp_ratio"])}
    is_whole = float(args["mlp_ratio"]).is_integer()
    return original | {"mlp_ratio": int(args["mlp_ratio"]), "use_mask_token": False} if is_whole else None


def original_state(state: dict[str, torch.Tensor], kind: str) -> dict[str, torch.Tensor]:
    """Convert a timm ViT's state dict back to the layout of transformers' "vit" or "dinov2" classifier."""
    out = {}
    for key, value in state.items():
        for pattern, replacement in _RENAMES_BACK + (_VIT_RENAMES_BACK if kind == "vit" else ()):
            key = re.sub(pattern, replacement, key)
        if key.startswith("head."):
            out[key.replace("head", "classifier")] = value
        elif ".attn.qkv." in key:
            for name, part in zip(("query", "key", "value"), value.chunk(3), strict=True):
                out[f"{kind}.{key.replace('attn.qkv', f'attention.attention.{name}')}"] = part.clone()
        else:
            out[f"{kind}.{key}"] = value
    head = out.get("classifier.weight")
    if kind == "dinov2" and head is not None and head.shape[1] == state["cls_token"].shape[2]:
        out["classifier.weight"] = torch.cat([head, torch.zeros_like(head)], dim=1)  # no weight for the patches' mean
    return out
