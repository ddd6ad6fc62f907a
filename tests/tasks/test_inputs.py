"""Every case in tests/inputs.py gives its correct result when it is run through the real command."""

import json
import re
from pathlib import Path

import pytest
import torch

import masksweep
from tests import inputs
from tests.helpers import command, without_ray

# The error with which `plan` must refuse a case.
REFUSED = {
    "one_folder_too_deep": r"look like containers.*try path: \S+/data/images\.",
    "vit_of_another_patch_size": "patches of 32 px, so the shapes differ",
    "pickle_protocol_4": "uses pickle protocol 4",
    "torchscript": "is a TorchScript program",
    "kaggle_unlabelled_test": "set holdout: 10%",
    "hub_offline": "HF_HUB_OFFLINE",
}
# The note that `plan` must print for a case that it accepts.
NOTED = {
    "vit_of_another_resolution": "taken from the checkpoint: image_size 384x384",
    "stale_ema": "using the EMA weights under 'state_dict_ema'; use_ema: false",
    "imagenet_r_subset_of_logits": "1,000 outputs can win; only_own_classes: true",
    "head_with_background_class": "class 0 is taken to be background",
    "one_based_labels": "the labels start at 1",
    "one_based_folders": "the labels start at 1",
    "csv_with_a_split_column": r"3 classes \(ant, bee, cow\). Splits: test, train. Images: 3 to evaluate from test",
    "imagenet_val_txt": "numbers are taken to count the sorted folders from 0",
}
# The overrides that the error or note asks for.
REMEDIES = {
    "one_folder_too_deep": ["datasets.0.path=data/images"],
    "vit_of_another_patch_size": ["models.0.args.patch_size=32"],
    "kaggle_unlabelled_test": ["datasets.0.holdout=50%"],
    "stale_ema": ["models.0.use_ema=false"],
    "imagenet_r_subset_of_logits": ["datasets.0.only_own_classes=true"],
}
IMPERFECT_WEIGHTS = {"one_based_folders", "timm_training_args"}  # not built to classify every image correctly


def expected_in_plan(name, case):
    """Return a pattern for a case's error or note or, if it has neither, for its counts of classes and images."""
    if name in REFUSED | NOTED:
        return (REFUSED | NOTED)[name]
    labels = case["labels"]
    return rf"Dataset d: {len(set(labels.values()))} classes .*\b{len(labels)} to evaluate"


@pytest.mark.parametrize("name", inputs.CASES)
def test_each_case(here, monkeypatch, name):
    case = inputs.CASES[name](here)
    Path("s.yaml").write_text(json.dumps(case["sweep"]))
    if "env" in case:  # the library has read its environment already
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", case["env"]["HF_HOME"])
    planned = command("plan", "s.yaml")
    assert planned.code == (2 if name in REFUSED else 0), planned.text
    assert re.search(expected_in_plan(name, case), planned.text), planned.text
    if name in REFUSED.keys() - REMEDIES.keys():
        return
    with without_ray():
        ran = command("run", "s.yaml", *REMEDIES.get(name, ()))
    assert ran.code == 0, ran.text
    assert "Dataset d: " in ran.text
    rows = masksweep.rows("s")
    saved = masksweep.load_model("s")
    found = dict(zip((image.rpartition("/")[2] for image in rows["image"]), rows["label"], strict=True))
    trains = case["sweep"]["strategies"] != ["pretrained"]
    if "labels" in case:
        labels = {file: inputs.NAMES.index(k) if trains else k for file, k in case["labels"].items()}
        if "holdout" in str([case, REMEDIES.get(name)]):
            assert found.items() <= labels.items()
        else:
            assert found == labels
        if not trains and name not in IMPERFECT_WEIGHTS:
            assert (rows["undefended"] == rows["label"]).all()
    if "logits" in case:
        ours = saved.model(inputs.probe(case.get("size", 32)))
        torch.testing.assert_close(ours, torch.tensor(case["logits"]), rtol=1e-5, atol=1e-5)
    for key, values in case.get("preprocess", {}).items():
        assert saved.config["pretrained_cfg"][key] == values


def test_a_wrappers_own_mean_and_std_are_used_without_being_given(here):
    sweep = inputs.madry_robustness(here)["sweep"]
    del sweep["models"][0]["preprocess"]
    Path("s.yaml").write_text(json.dumps(sweep))
    assert "mean 0.5/0.5/0.5, std 0.5/0.5/0.5" in command("plan", "s.yaml").text
    assert "mean 0.2/0.2/0.2, std 0.5/0.5/0.5" in command("plan", "s.yaml", "models.0.preprocess.mean=0.2").text
