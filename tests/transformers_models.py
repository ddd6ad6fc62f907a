"""Tiny random models of transformers' families, with their image processors, as `save_pretrained` writes them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.helpers import enlivened

NAMES = ["zebra", "ant", "sea_lion"]
TOKENS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
MLP = {"intermediate_size": 24}
SQUASHED = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}
FAMILIES = {
    "resnet": ("ResNet", STAGES | {"embedding_size": 8}, "ConvNext", {"size": {"shortest_edge": 48}}),
    "convnext": ("ConvNext", STAGES | {"num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
    "convnextv2": ("ConvNextV2", STAGES | {"num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "regnet": (
        "RegNet",
        STAGES | {"embedding_size": 8, "groups_width": 4},
        "ConvNext",
        {"size": {"shortest_edge": 32}},
    ),
    "swin": (
        "Swin",
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
        "ViT",
        SQUASHED | {"resample": 3},
    ),
    "beit": ("Beit", TOKENS | MLP | {"use_relative_position_bias": True}, "Beit", SQUASHED | {"do_center_crop": False}),
    "deit": ("DeiT", TOKENS | MLP, "DeiT", CROPPED | {"size": {"height": 39, "width": 39}}),
    "dinov2": ("Dinov2", TOKENS | {"image_size": 48}, "Bit", CROPPED),
    "dinov2 with registers": ("Dinov2WithRegisters", TOKENS, "Bit", CROPPED),
    "vit": ("ViT", TOKENS | MLP, "ViT", SQUASHED),
    "vit with relu": ("ViT", TOKENS | MLP | {"hidden_act": "relu"}, "ViT", SQUASHED),
    "mobilenet": ("MobileNetV2", {"depth_multiplier": 0.1, "finegrained_output": False}, "MobileNetV2", CROPPED),
    "mobilevit": (
        "MobileViT",
        {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2, "image_size": 64},
        "MobileViT",
        {"size": {"shortest_edge": 70}, "crop_size": {"height": 64, "width": 64}},
    ),
}
"""For each family: the prefix of its classes, its settings, the prefix of its processor's class, and those settings."""


def _with_large_weights(model):
    """Give a model weights under which every layer and pixel matters, unlike those that transformers starts with."""
    for parameter in enlivened(model).parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    return model.eval()


def write_classifier(family, folder="model", kind="ForImageClassification", **changes):
    """Save a classifier of three classes with its processor, and return the two."""
    prefix, settings, processor_prefix, processor_settings = FAMILIES[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{prefix}Config")(**settings | {"id2label": dict(enumerate(NAMES))} | changes)
    model = _with_large_weights(getattr(transformers, prefix + kind)(config))
    processor = getattr(transformers, f"{processor_prefix}ImageProcessorPil")(**processor_settings)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def write_clip(kind, folder="model"):
    """Save a CLIP or a SigLIP with its processor and a tokenizer of whole words, and return the three."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["[pad]", "[unknown]", "a", "photo", "sketch", "of", ".", "zebra", "ant", "sea", "lion", "[end]"]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[unknown]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("$A [end]", special_tokens=[("[end]", len(words) - 1)])
    inputs = ["input_ids", "attention_mask"] if kind == "CLIP" else ["input_ids"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[pad]", model_input_names=inputs)
    text = {key: TOKENS[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")} | MLP
    text |= {"vocab_size": len(words), "max_position_embeddings": 16, "eos_token_id": len(words) - 1}
    text |= {"bos_token_id": 0, "pad_token_id": 0}
    more = {"projection_dim": 12} if kind == "CLIP" else {}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=TOKENS | MLP, **more)
    model = _with_large_weights(getattr(transformers, f"{kind}Model")(config))
    model.logit_scale.data.fill_(2.5)
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**(CROPPED if kind == "CLIP" else SQUASHED))
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return model, processor, tokenizer


def write_odd_images(folder="data", splits=("",)):
    """Write two images for each class and split, each of another shape, and return the last split's in class order."""
    rng = np.random.default_rng(0)
    for split in splits:
        files = [Path(folder, split, name, f"{number}.png") for name in sorted(NAMES) for number in range(2)]
        for file, size in zip(files, [(41, 67), (90, 33), (20, 31), (32, 32), (131, 128), (55, 56)], strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(file)
    return [Image.open(file).convert("RGB") for file in files]


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))
