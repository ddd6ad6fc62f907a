"""Checkpoints as training scripts and other libraries save them, each with images and a sweep that evaluates it.

Each case writes its files into a folder, and returns the sweep's keys, each image's label and the expected outcome.
"""

import argparse
import json

import numpy as np
import timm
import torch
import torch.distributed.checkpoint as dcp
from PIL import Image
from safetensors.torch import save_file
from torch.nn.utils import prune

from tests.inputs import CNN, NAMES, encoded, images, listing, pixels, reader, saved, sweep, write

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def evaluated(folder, labels, expect, model=None, /, **dataset):
    keys = sweep(saved(folder, (model or reader()).state_dict()), **dataset)
    return {"sweep": keys, "labels": labels, "expect": expect}


def with_weights(folder, model, expect):
    return {"sweep": sweep(model), "labels": images(folder, "data/{c}/{i}.png"), "expect": expect}


def by_timm(folder, model, **options):
    """A checkpoint as timm's training script saves it."""
    args = argparse.Namespace(model="test_resnet", **options)
    content = {"epoch": 9, "arch": "test_resnet", "state_dict": model.state_dict(), "version": 2, "args": args}
    return saved(folder, content, "model_best.pth.tar")


def greys(folder, levels, dtype, ending="png"):
    """Write two flat grey images for each class, whose brightness is that class's level, and return their labels."""
    labels = {}
    for k, level in enumerate(levels):
        for n in range(2):
            (path := folder / f"data/{NAMES[k]}/{k}{n}.{ending}").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((32, 32), level + n, dtype)).save(path)
            labels[path.name] = k
    return labels


def grey_reader(levels=(30, 125, 220), channels=3):
    return reader(examples=[np.full((32, 32, channels), level, np.uint8) for level in levels], in_chans=channels)


def vit_reader(examples):
    """A one-block ViT of 32 px, as tensors named in transformers' way, that gives examples[k] the output k."""
    torch.manual_seed(0)
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 0}
    model = timm.models.VisionTransformer(**shape, norm_layer=lambda n, **_: torch.nn.LayerNorm(n, 1e-12)).eval()
    with torch.no_grad():
        centres = model(torch.tensor(np.stack(examples)).permute(0, 3, 1, 2) / 127.5 - 1)
    own, layer = model.state_dict(), "vit.encoder.layer.0"
    state = {"classifier.weight": 2 * centres, "classifier.bias": -centres.square().sum(1)}
    state |= {"vit.embeddings.cls_token": own["cls_token"], "vit.embeddings.position_embeddings": own["pos_embed"]}
    for end in ("weight", "bias"):
        for theirs, ours in {
            "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
            "vit.layernorm": "norm",
            f"{layer}.layernorm_before": "blocks.0.norm1",
            f"{layer}.layernorm_after": "blocks.0.norm2",
            f"{layer}.attention.output.dense": "blocks.0.attn.proj",
            f"{layer}.intermediate.dense": "blocks.0.mlp.fc1",
            f"{layer}.output.dense": "blocks.0.mlp.fc2",
        }.items():
            state[f"{theirs}.{end}"] = own[f"{ours}.{end}"]
        for part, value in zip(("query", "key", "value"), own[f"blocks.0.attn.qkv.{end}"].chunk(3), strict=True):
            state[f"{layer}.attention.attention.{part}.{end}"] = value.clone()
    return state


def by_transformers(folder, state, kind="vit", **processor):
    """A folder as save_pretrained writes it."""
    config = {"model_type": kind, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "id2label": dict(enumerate(NAMES))}
    usual = {"image_processor_type": "ViTImageProcessor", "do_resize": True, "size": {"height": 32, "width": 32}}
    usual |= {"resample": 2, "do_rescale": True, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write(folder / "model/config.json", json.dumps(config))
    write(folder / "model/preprocessor_config.json", json.dumps(usual | processor))
    torch.save(state, folder / "model/pytorch_model.bin")
    return {"name": "m", "arch": "./model"}


@case
def timm_ignores_letter_case(folder):
    """timm's folder reader sorts names in lower case, where ImageFolder puts capitals first."""
    labels = images(folder, "data/{c}/{i}.png", ["ant", "Bee", "cow"])
    return {"sweep": sweep(by_timm(folder, reader())), "labels": labels, "expect": "timm's order: 100%"}


@case
def timm_sorts_numbers_in_names(folder):
    labels = images(folder, "data/{c}/{i}.png", ["sign1", "sign2", "sign10"])
    return {"sweep": sweep(by_timm(folder, reader())), "labels": labels, "expect": "timm's order: 100%"}


@case
def timm_pooling_option(folder):
    """Trained with --gp max, which no weight shows. The class is a small spot, which an average washes out."""
    spots = [np.pad(pixels(k), ((48, 48), (48, 48), (0, 0)), constant_values=128) for k in range(3)]
    for name, spot in zip(NAMES, spots, strict=True):
        (folder / "data" / name).mkdir(parents=True)
        Image.fromarray(spot).save(folder / "data" / name / f"{name}.png")
    model = by_timm(folder, reader(examples=spots, global_pool="max"), gp="max") | {"image_size": 128}
    labels = {f"{name}.png": k for k, name in enumerate(NAMES)}
    return {"sweep": sweep(model), "labels": labels, "expect": "the option is applied: 100% undefended"}


@case
def one_input_channel(folder):
    labels, model = greys(folder, [30, 125, 220], np.uint8), grey_reader(channels=1)
    keys = sweep(saved(folder, model.state_dict()) | {"args": {"in_chans": 1}})
    return {"sweep": keys, "labels": labels, "expect": "reads: 100%"}


@case
def one_logit_for_two_classes(folder):
    """A head that was trained with a sigmoid."""
    labels, model = images(folder, "data/{c}/{i}.png", NAMES[:2]), reader((0, 1))
    state = model.state_dict()
    state |= {key: state[key][1:] - state[key][:1] for key in ("fc.weight", "fc.bias")}
    return {"sweep": sweep(saved(folder, state)), "labels": labels, "expect": "class 1 above 0: 100%"}


@case
def index_list_that_lacks_some_classes(folder):
    """A sample of ImageNet's val.txt: the labels are 0, 1 and 2, and the head has 1,000 outputs."""
    write(folder / "val.txt", listing(labels := images(folder, "data/val_{i:08}.JPEG")))
    return evaluated(folder, labels, "indices: 100%, with a note", reader(size=1000), labels="val.txt")


@case
def preprocess_for_all_models(folder):
    case = evaluated(folder, images(folder, "data/{c}/{i}.png"), "reads: 100%")
    case["sweep"]["preprocess"] = case["sweep"]["models"][0].pop("preprocess")
    return case


@case
def transformers_vit_sees_the_whole_image(folder):
    """Its processor squashes an image and crops nothing. Here the class is at the two ends of a wide image."""
    labels, squashed = {}, []
    for k, name in enumerate(NAMES):
        wide = Image.fromarray(np.hstack([pixels(k), np.full((32, 64, 3), 128, np.uint8), pixels(k)]).repeat(2, 0))
        (folder / "data" / name).mkdir(parents=True)
        wide.save(folder / "data" / name / f"{name}.png")
        labels[f"{name}.png"] = k
        squashed.append(np.array(wide.resize((32, 32), Image.BILINEAR)))
    model = by_transformers(folder, vit_reader(squashed))
    return {"sweep": sweep(model), "labels": labels, "expect": "resized as its processor says: 100% undefended"}


@case
def transformers_vit_without_rescaling(folder):
    """do_rescale is off and the weights are for pixels from 0 to 255."""
    state, key = vit_reader([pixels(k) for k in range(3)]), "vit.embeddings.patch_embeddings.projection"
    state[f"{key}.bias"] = state[f"{key}.bias"] - state[f"{key}.weight"].sum((1, 2, 3))
    state[f"{key}.weight"] = state[f"{key}.weight"] / 127.5
    model = by_transformers(folder, state, do_rescale=False, do_normalize=False)
    return with_weights(folder, model, "100% undefended")


@case
def class_names_inside_the_checkpoint(folder):
    """The file records its own order beside the weights."""
    content = {"state_dict": reader((2, 0, 1)).state_dict(), "class_to_idx": {"bee": 0, "cow": 1, "ant": 2}}
    labels = {file: (2, 0, 1)[k] for file, k in images(folder, "data/{c}/{i}.png").items()}
    return {"sweep": sweep(saved(folder, content)), "labels": labels, "expect": "matched by name: 100%"}


@case
def timm_class_map(folder):
    """Trained with --class-map, which the checkpoint's options record. The file lies beside the checkpoint."""
    write(folder / "classes.txt", "bee\ncow\nant\n")
    labels = {file: (2, 0, 1)[k] for file, k in images(folder, "data/{c}/{i}.png").items()}
    model = by_timm(folder, reader((2, 0, 1)), class_map="classes.txt")
    return {"sweep": sweep(model), "labels": labels, "expect": "the map's order: 100%"}


@case
def imagenet_devkit_numbers(folder):
    """The devkit's ground truth runs from 1 to 1,000 in an order of its own: its 1, 2, 3 are outputs 278, 212, 250."""
    files = images(folder, "data/ILSVRC2012_val_{i:08}.JPEG")
    write(folder / "data/ILSVRC2012_val_00000006.JPEG", encoded(3, kind="JPEG"))
    numbers = {file: k + 1 for file, k in files.items()} | {"ILSVRC2012_val_00000006.JPEG": 1000}
    write(folder / "val.txt", listing(numbers))
    outputs = (278, 212, 250, 543)
    labels = {file: outputs[min(number, 4) - 1] for file, number in numbers.items()}
    expect = "a refusal that names the devkit's order"
    return evaluated(folder, labels, expect, reader(outputs, size=1000), labels="val.txt")


@case
def weights_for_bgr(folder):
    """Trained on what cv2.imread gives. Nothing records that."""
    model = reader(examples=[pixels(k)[..., ::-1] for k in (0, 1, 3)])
    labels = {}
    for k, colour in enumerate((0, 1, 3)):
        for n in range(2):
            write(folder / f"data/{NAMES[k]}/{k}{n}.png", encoded(colour, n))
            labels[f"{k}{n}.png"] = k
    case = evaluated(folder, labels, "100% with `preprocess: {channels: bgr}`", model)
    case["sweep"]["models"][0]["preprocess"] = CNN["preprocess"] | {"channels": "bgr"}
    return case


@case
def timm_model_saved_by_transformers(folder):
    """A timm model that transformers' Trainer fine-tuned. Its config.json has "model_args": null."""
    config = {"model_type": "timm_wrapper", "architecture": "test_resnet", "model_args": None, "label_names": NAMES}
    write(folder / "model/config.json", json.dumps(config | {"num_classes": 3}))
    state = {f"timm_model.{key}": value for key, value in reader().state_dict().items()}
    torch.save(state, folder / "model/pytorch_model.bin")
    return with_weights(folder, CNN | {"arch": "./model"}, "reads: 100%")


@case
def lora_adapter_folder(folder):
    """What PEFT's save_pretrained writes: the adapter and the head, and the name of the base model."""
    state = vit_reader([pixels(k) for k in range(3)])
    head = {f"base_model.model.{key}": state[key] for key in ("classifier.weight", "classifier.bias")}
    query = "base_model.model.vit.encoder.layer.0.attention.attention.query"
    model = by_transformers(folder, state | {"classifier.weight": torch.zeros(3, 32)}) | {"weights": "adapter"}
    config = {"peft_type": "LORA", "base_model_name_or_path": "model", "r": 2, "lora_alpha": 2}
    config |= {"target_modules": ["query"], "modules_to_save": ["classifier"]}
    write(folder / "adapter/adapter_config.json", json.dumps(config))
    pair = {f"{query}.lora_A.weight": torch.ones(2, 32), f"{query}.lora_B.weight": torch.zeros(32, 2)}
    save_file(head | pair, folder / "adapter/adapter_model.safetensors")
    return with_weights(folder, model, "a refusal that names the adapter and merge_and_unload")


@case
def dinov2_with_a_classifier(folder):
    """transformers feeds its head the class token and the patches' mean, so the head is twice as wide."""
    state = {}
    for key, value in vit_reader([pixels(k) for k in range(3)]).items():
        for old, new in {
            "vit.": "dinov2.",
            "layernorm_before": "norm1",
            "layernorm_after": "norm2",
            "intermediate.dense": "mlp.fc1",
            "0.output.dense": "0.mlp.fc2",
        }.items():
            key = key.replace(old, new)
        state[key] = value
    state |= {f"dinov2.encoder.layer.0.layer_scale{n}.lambda1": torch.ones(32) for n in (1, 2)}
    state["dinov2.embeddings.mask_token"] = torch.zeros(1, 32)
    state["classifier.weight"] = torch.cat([state["classifier.weight"], torch.zeros(3, 32)], 1)
    expect = "a refusal that names this head; for training, it is replaced"
    return with_weights(folder, by_transformers(folder, state, "dinov2"), expect)


@case
def transformers_5_state_dict(folder):
    """torch.save(model.state_dict()) with transformers 5.27, whose ViT has new names in memory."""
    state = {}
    for key, value in vit_reader([pixels(k) for k in range(3)]).items():
        for old, new in {
            "encoder.layer": "layers",
            **{f"attention.{part}": f"{part[0]}_proj" for part in ("query", "key", "value")},
            "attention.output.dense": "attention.o_proj",
            "intermediate.dense": "mlp.fc1",
            "output.dense": "mlp.fc2",
        }.items():
            key = key.replace(old, new)
        state[key] = value
    return with_weights(folder, by_transformers(folder, state), "reads: 100% undefended")


@case
def keras_weights(folder):
    """Only the first bytes are real here. A whole .h5, .keras or .npz file gets the same message."""
    write(folder / "model.weights.h5", b"\x89HDF\r\n\x1a\n" + bytes(88))
    return with_weights(folder, CNN | {"weights": "model.weights.h5"}, "a refusal that names the format, not damage")


@case
def fsdp_checkpoint_folder(folder):
    dcp.save({"model": reader().state_dict()}, checkpoint_id=folder / "step_100", no_dist=True)
    return with_weights(folder, CNN | {"weights": "step_100"}, "a refusal that names the format and dcp_to_torch_save")


@case
def ray_tune_pair(folder):
    """A trial's checkpoint as the tutorials save it: a tuple of the model's and the optimiser's state."""
    model = reader()
    pair = model.state_dict(), torch.optim.SGD(model.parameters(), lr=0.1).state_dict()
    return with_weights(folder, saved(folder, pair, "checkpoint.pt"), "reads: 100%")


@case
def mlflow_model_uri(folder):
    expect = "a refusal that says that MLflow URIs are not read, and how to export the weights"
    return with_weights(folder, CNN | {"weights": "models:/pets/1"}, expect)


@case
def dropout_before_the_head(folder):
    """model.fc = Sequential(Dropout(), Linear()), so the head's keys are fc.1.*."""
    state = {key.replace("fc.", "fc.1."): value for key, value in reader().state_dict().items()}
    return with_weights(folder, saved(folder, state), "reads: 100%")


@case
def pruned_weights(folder):
    """torch.nn.utils.prune leaves weight_orig and weight_mask in place of weight."""
    prune.l1_unstructured((model := reader()).conv1[0], "weight", 0.02)
    return with_weights(folder, saved(folder, model.state_dict()), "reads: 100%")
