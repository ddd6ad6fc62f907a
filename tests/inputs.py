"""Small data sets and checkpoints that are easy to misread, modelled on public bug reports.

Each case writes its files into an empty folder, and returns a dict:

sweep    keys for a sweep file in that folder (paths are relative to it)
labels   the correct model output (or class name) for each evaluation image, by file name or row number
logits   what the weights must give on probe(size), with no preprocessing
expect   the correct result in words
Other keys (preprocess, size, env) are what the words refer to.

Class k is a noisy flat colour and reader() tells the colours apart, so where `expect` says 100% the weights earn it.
"""

import argparse
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

COLOURS = np.array([(220, 40, 40), (40, 220, 40), (40, 40, 220), (220, 220, 40)])
NAMES = ["ant", "bee", "cow"]
SYNSETS = ["n01440764", "n01443537", "n01484850"]  # ImageNet's classes 0, 1 and 2
VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2}
CNN = {"name": "m", "arch": "test_resnet", "image_size": 32, "preprocess": {"mean": 0.5, "std": 0.5}}
FRESH = CNN | {"weights": "random"}
CASES = {}


def case(function):
    """Register a function in `CASES`, under its own name."""
    CASES[function.__name__] = function
    return function


def pixels(k, n=0):
    """Return image number `n` of class `k`, as noisy pixels [32, 32, 3] of that class's colour."""
    noise = np.random.default_rng([k, n]).integers(-20, 21, (32, 32, 3))
    return (COLOURS[k] + noise).astype(np.uint8)


def encoded(k, n=0, kind="PNG"):
    """Return the bytes of an image file for image number `n` of class `k`."""
    Image.fromarray(pixels(k, n)).save(out := io.BytesIO(), kind)
    return out.getvalue()


def write(path, content):
    """Write text or bytes to a file, creating its folders."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def images(folder, pattern, names=NAMES, each=2, first=0):
    """Write `each` images per class, and return their class numbers by file name.

    The pattern for their paths may use {c}, the class's name, and {i}, a running number.
    """
    found = {}
    for i, k in enumerate((k for k in range(len(names)) for _ in range(each)), first):
        path = folder / pattern.format(c=names[k], i=i)
        write(path, encoded(k, i, {".ppm": "PPM", ".png": "PNG"}.get(path.suffix, "JPEG")))
        found[path.name] = k
    return found


def named(labels, names=NAMES):
    """Replace the class numbers in {file name: number} by class names."""
    return {file: names[k] for file, k in labels.items()}


def reader(outputs=(0, 1, 2), size=None, examples=None, **options):
    """Build a test_resnet that gives colour k (or examples[k]) the output outputs[k], with a mean and std of 0.5."""
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=size or len(outputs), **options).eval()
    examples = examples or [pixels(k) for k in range(len(outputs))]
    batch = torch.tensor(np.stack(examples)).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        centres = model.forward_head(model.forward_features(batch), pre_logits=True)
        model.fc.weight.zero_(), model.fc.bias.fill_(-1e3)
        model.fc.weight[list(outputs)], model.fc.bias[list(outputs)] = 2 * centres, -centres.square().sum(1)
    return model


def probe(size=32):
    """Return a fixed batch of two random inputs, on which two models' logits can be compared."""
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(1))


def logits(model, size=32):
    with torch.no_grad():
        return model.eval()(probe(size)).tolist()


def sweep(model, strategy="pretrained", **dataset):
    """Return the keys of a small sweep of one model on the folder `data`."""
    return {
        "datasets": [{"name": "d", "path": "data"} | dataset],
        "models": [model],
        "strategies": [strategy],
        "patch": "5px",
        "train": {"epochs": 1, "batch_size": 4},
        "evaluations": [{"kind": "certify", "masks": 3}],
    }


def saved(folder, content, file="w.pth", **options):
    """Save a checkpoint, and return the sweep's entry for a test_resnet with those weights."""
    torch.save(content, folder / file, **options)
    return CNN | {"weights": file}


def with_names(folder, model, names):
    """Save a model as a timm folder whose config names its classes, and return the sweep's entry for it."""
    write(folder / "model/config.json", json.dumps({"architecture": "test_resnet", "label_names": names}))
    save_file(model.state_dict(), folder / "model/model.safetensors")
    return CNN | {"arch": "./model"}


def listing(labels, form="{} {}\n"):
    """Format {file name: label} as the lines of a labels file."""
    return "".join(form.format(*row) for row in labels.items())


# Easily misread


@case
def one_folder_too_deep(folder):
    labels = named(images(folder, "data/images/{c}/{i}.png", each=4))
    return {"sweep": sweep(FRESH, "rand", holdout="50%"), "labels": labels, "expect": "3 classes, or a refusal"}


@case
def head_names_in_another_case(folder):
    """The weights name their classes, with capitals and not in alphabetical order."""
    labels = images(folder, "data/{i}.png")
    write(folder / "labels.csv", "image,label\n" + listing(named(labels, ["Ant", "Bee", "Cow"]), "{},{}\n"))
    model = with_names(folder, reader((2, 0, 1)), ["Bee", "Cow", "Ant"])
    labels = {file: (2, 0, 1)[k] for file, k in labels.items()}
    return {"sweep": sweep(model, labels="labels.csv"), "labels": labels, "expect": "matched by name: 100%"}


@case
def csv_with_mixed_case_labels(folder):
    """As in Oxford Pets, some names have capitals. ImageFolder and sorted() put those first."""
    names = ["Bengal", "Birman", "Bombay", "beagle"]
    labels = images(folder, "data/{i}.png", names)
    write(folder / "labels.csv", "image,label\n" + listing(named(labels, names), "{},{}\n"))
    model = saved(folder, reader((0, 1, 2, 3)).state_dict())
    return {"sweep": sweep(model, labels="labels.csv"), "labels": labels, "expect": "the class folders' order: 100%"}


@case
def csv_with_a_split_column(folder):
    everything = named(images(folder, "data/{i}.png", each=4))
    rows = [(file, name, "train" if number % 4 else "test") for number, (file, name) in enumerate(everything.items())]
    write(folder / "labels.csv", "image,label,split\n" + "".join(",".join(row) + "\n" for row in rows))
    labels = {file: NAMES.index(name) for file, name, split in rows if split == "test"}
    model = saved(folder, reader().state_dict())
    return {"sweep": sweep(model, labels="labels.csv"), "labels": labels, "expect": "the 3 test rows, or a note"}


def _vit(folder, **real):
    images(folder, "data/{c}/{i}.png")
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=3, **VIT, **real)
    torch.save(model.state_dict(), folder / "w.pth")
    return model, sweep({"name": "m", "arch": "vit_tiny_patch16_224", "args": VIT, "weights": "w.pth"})


@case
def vit_of_another_resolution(folder):
    model, keys = _vit(folder, img_size=384)
    return {"sweep": keys, "size": 384, "logits": logits(model, 384), "expect": "384 px"}


@case
def vit_of_another_patch_size(folder):
    model, keys = _vit(folder, patch_size=32)
    return {"sweep": keys, "size": 224, "logits": logits(model, 224), "expect": "a refusal: the shapes differ"}


@case
def timm_training_args(folder):
    """timm's train.py stores its options, with --mean and --std, in the checkpoint."""
    labels, options = images(folder, "data/{c}/{i}.png"), {"mean": [0.1] * 3, "std": [0.9] * 3}
    content = {"arch": "test_resnet", "state_dict": reader().state_dict(), "args": argparse.Namespace(**options)}
    model = {key: value for key, value in saved(folder, content, "best.pth.tar").items() if key != "preprocess"}
    return {"sweep": sweep(model), "labels": labels, "preprocess": options, "expect": "these, or a warning"}


@case
def stale_ema(folder):
    labels, model = images(folder, "data/{c}/{i}.png"), reader()
    content = {"state_dict": model.state_dict(), "state_dict_ema": reader((1, 2, 0)).state_dict()}
    keys = sweep(saved(folder, content))
    return {"sweep": keys, "labels": labels, "logits": logits(model), "expect": "a setting that picks state_dict"}


@case
def imagenet_r_subset_of_logits(folder):
    """The benchmark takes the argmax over its own classes only. Here a class outside them always wins."""
    labels, model = images(folder, "data/{c}/{i}.png", SYNSETS), reader(size=1000)
    model.fc.bias.data[500] = 1e3
    keys = sweep(saved(folder, model.state_dict()))
    return {"sweep": keys, "labels": labels, "expect": "a setting for the subset's logits (100%), or a note"}


# Checkpoints


def _checkpoint(folder, make, expect="loads", file="w.pth", **options):
    labels, model = images(folder, "data/{c}/{i}.png"), reader()
    keys = sweep(saved(folder, make(model.state_dict()), file, **options))
    return {"sweep": keys, "labels": labels, "logits": logits(model), "expect": expect}


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@case
def lightning_prefix(folder):
    return _checkpoint(folder, lambda s: {"epoch": 3, "state_dict": prefixed("model.", s)}, file="last.ckpt")


@case
def numpy_array_beside_weights(folder):
    return _checkpoint(folder, lambda s: {"state_dict": s, "class_accuracy": np.ones(3)})


@case
def madry_robustness(folder):
    def make(state):
        half = {"new_mean": torch.full((3, 1, 1), 0.5), "new_std": torch.full((3, 1, 1), 0.5)}
        parts = {"normalizer.": half, "model.": state, "attacker.normalize.": half, "attacker.model.": state}
        return {"model": {k: v for part, s in parts.items() for k, v in prefixed(f"module.{part}", s).items()}}

    return _checkpoint(folder, make, "loads, with the file's mean and std")


@case
def pickle_protocol_4(folder):
    return _checkpoint(folder, dict, "loads, or a refusal that does not call the file cut off", pickle_protocol=4)


@case
def torchscript(folder):
    result = _checkpoint(folder, dict, "a refusal that says TorchScript")
    torch.jit.trace(reader(), probe()).save(str(folder / "w.pth"))
    return result


@case
def sharded_safetensors(folder):
    labels, model = images(folder, "data/{c}/{i}.png"), reader()
    write(folder / "model/config.json", json.dumps({"architecture": "test_resnet"}))
    state = model.state_dict()
    homes = {key: f"model-0000{1 + 2 * n // len(state)}-of-00002.safetensors" for n, key in enumerate(state)}
    for file in set(homes.values()):
        save_file({key: state[key] for key in state if homes[key] == file}, folder / "model" / file)
    write(folder / "model/model.safetensors.index.json", json.dumps({"weight_map": homes}))
    return {"sweep": sweep(CNN | {"arch": "./model"}), "labels": labels, "logits": logits(model), "expect": "loads"}


@case
def head_with_background_class(folder):
    labels = {file: k + 1 for file, k in images(folder, "data/{c}/{i}.png", SYNSETS).items()}
    keys = sweep(saved(folder, reader((1, 2, 3), 1001).state_dict()))
    return {"sweep": keys, "labels": labels, "expect": "labels shifted by one, or a message about class 0"}


# Data


def _data(folder, labels, expect="reads", model=None, **dataset):
    keys = sweep(saved(folder, (model or reader()).state_dict()), **dataset)
    return {"sweep": keys, "labels": labels, "expect": expect}


@case
def tiny_imagenet(folder):
    images(folder, "data/train/{c}/images/{c}_{i}.JPEG", SYNSETS)
    labels = images(folder, "data/val/images/val_{i}.JPEG")
    images(folder, "data/test/images/test_{i}.JPEG")
    write(folder / "data/val/val_annotations.txt", listing(named(labels, SYNSETS), "{}\t{}\t0\t3\t20\t31\n"))
    return _data(folder, labels) | {"sweep": sweep(CNN | {"weights": "w.pth"}, labels="data/val/val_annotations.txt")}


@case
def imagenet_val_txt(folder):
    """Synset folders to train on, and 'file index' rows for the flat val folder."""
    images(folder, "data/train/{c}/{c}_{i}.JPEG", SYNSETS)
    write(folder / "val.txt", listing(labels := images(folder, "data/val/val_{i:08}.JPEG")))
    return _data(folder, labels) | {"sweep": sweep(CNN | {"weights": "w.pth"}, labels="val.txt")}


@case
def one_based_labels(folder):
    labels = images(folder, "data/{i}.jpg")
    write(folder / "labels.txt", listing({file: k + 1 for file, k in labels.items()}))
    keys = sweep(saved(folder, reader().state_dict()), labels="labels.txt")
    return {"sweep": keys, "labels": labels, "expect": "reads, or a message that the labels start at 1"}


@case
def one_based_folders(folder):
    """Folders 1 to 10, with folder 1 as output 0."""
    labels = {f"{k}.png": k for k in range(10)}
    for file, k in labels.items():
        write(folder / f"data/{k + 1}/{file}", encoded(k % 3, k))
    return _data(folder, labels, "reads", reader(size=10), class_order="numeric")


@case
def metadata_csv_in_each_split(folder):
    for split, first in (("train", 0), ("test", 10)):
        labels = named(images(folder, f"data/{split}/{{i}}.png", first=first))
        write(folder / f"data/{split}/metadata.csv", "file_name,label\n" + listing(labels, "{},{}\n"))
    return {"sweep": sweep(FRESH, "rand", labels="data/train/metadata.csv"), "labels": labels, "expect": "reads both"}


@case
def metadata_jsonl(folder):
    labels = images(folder, "data/{i}.png")
    write(folder / "data/metadata.jsonl", listing(labels, '{{"file_name": "{}", "label": {}}}\n'))
    keys = sweep(saved(folder, reader().state_dict()), labels="data/metadata.jsonl")
    return {"sweep": keys, "labels": labels, "expect": "reads, or a message that says JSON Lines is not read"}


@case
def roboflow_one_hot(folder):
    labels = images(folder, "data/valid/p{i}_jpg.rf.{i:032x}.jpg")
    rows = {file: ", ".join(str(int(k == j)) for j in range(3)) for file, k in labels.items()}
    write(folder / "data/valid/_classes.csv", "filename, ant, bee, cow\n" + listing(rows, "{}, {}\n"))
    keys = sweep(saved(folder, reader().state_dict()), labels="data/valid/_classes.csv")
    return {"sweep": keys, "labels": labels, "expect": "reads, or a message that names one-hot columns"}


def _table():
    rows = [(k, n) for k in range(3) for n in range(2)]
    cells = [{"bytes": encoded(*row), "path": None} for row in rows]
    return pa.table({"image": cells, "label": [k for k, _ in rows]}), {str(i): k for i, (k, _) in enumerate(rows)}


@case
def save_to_disk(folder):
    table, labels = _table()
    write(folder / "data/dataset_dict.json", '{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        write(folder / f"data/{split}/state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
        with pa.ipc.new_stream(folder / f"data/{split}/data-00000-of-00001.arrow", table.schema) as stream:
            stream.write_table(table)
    return _data(folder, labels, "reads, or a message that names Arrow")


@case
def webdataset(folder):
    (folder / "data").mkdir()
    with tarfile.open(folder / "data/set-validation-0000.tar", "w") as tar:
        for k in range(3):
            for name, content in ((f"{k}.png", encoded(k)), (f"{k}.cls", b"%d" % k)):
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return _data(folder, {f"{k}.png": k for k in range(3)}, "reads, or a message that names tar")


@case
def medmnist_npz(folder):
    arrays = {"images": np.stack([pixels(k) for k in range(3)]), "labels": np.arange(3, dtype=np.uint8)[:, None]}
    np.savez(folder / "set.npz", **{f"{s}_{k}": v for s in ("train", "val", "test") for k, v in arrays.items()})
    return _data(folder, {str(k): k for k in range(3)}, "reads, or a message that names npz", path="set.npz")


@case
def kaggle_unlabelled_test(folder):
    labels = named(images(folder, "data/train/a{i:07x}.jpg"))
    images(folder, "data/test/b{i:07x}.jpg")
    write(folder / "labels.csv", "id,breed\n" + listing({file[:-4]: name for file, name in labels.items()}, "{},{}\n"))
    return {"sweep": sweep(FRESH, "rand", labels="labels.csv"), "labels": labels, "expect": "a message about holdout:"}


@case
def hub_offline(folder):
    labels, env = images(folder, "data/{c}/{i}.png", SYNSETS), {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    keys = sweep({"name": "resnet18.a1_in1k"})
    return {"sweep": keys, "labels": labels, "env": env, "expect": "a message that names HF_HUB_OFFLINE"}
