"""The papers' architectures from planning to evaluation, and the basic forms of checkpoints and heads."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from timm.models import resnetv2

import masksweep
from tasks.core.errors import InputError
from tasks.evaluations.feature_drop import FeatureDrop
from tasks.evaluations.loaded_model import Chunk
from tasks.models.inspection import inspect_model
from tasks.models.model import Model
from tests.helpers import (
    CNN,
    TINY,
    VIT_ARGS,
    command,
    enlivened,
    lively,
    open_cell,
    plan_of,
    run_here,
    step_ids,
    write_folders,
    write_sweep,
)

SMALL_VIT = {"image_size": 32, "args": VIT_ARGS}
PAPERS = {
    "resnetv2_50x1_bit.goog_distilled_in1k": {
        "image_size": 64,
        "args": {"channels": [128] * 4},
    },
    "vit_base_patch16_224.augreg_in21k_ft_in1k": SMALL_VIT,
    "convnext_tiny.fb_in22k_ft_in1k": {"image_size": 32, "args": {"depths": [1, 1, 1, 1], "dims": [8, 8, 8, 8]}},
    "vit_large_patch16_224.augreg_in21k_ft_in1k": SMALL_VIT,
    "deit_small_patch16_224.fb_in1k": SMALL_VIT,
    "deit_tiny_distilled_patch16_224.fb_in1k": SMALL_VIT,
    "tnt_s_legacy_patch16_224.in1k": {"image_size": 32, "args": {"embed_dim": 24, "depth": 1}},
    "swin_tiny_patch4_window7_224.ms_in1k": {
        "image_size": 64,
        "args": {"embed_dim": 6, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    },
    "regnety_002.pycls_in1k": {"image_size": 32, "args": {"depth": 5, "w0": 8, "wa": 14, "wm": 2}},
    "resnet50.tv_in1k": {"image_size": 32, "args": {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8]}},
}


@pytest.fixture
def shallow_bit(monkeypatch):
    """Cut BiT's 16 blocks down to 5. timm takes no argument for its depth."""
    create = resnetv2._create_resnetv2_bit
    monkeypatch.setattr(
        resnetv2, "_create_resnetv2_bit", lambda *args, layers, **kwargs: create(*args, layers=[2, 1, 1, 1], **kwargs)
    )


@pytest.mark.parametrize("arch", PAPERS)
def test_each_architecture_trains_is_certified_and_has_sites(here, shallow_bit, arch):
    model = {"name": arch, "weights": "random"} | PAPERS[arch]
    torch.manual_seed(0)
    torch.save(enlivened(plan_of(models=[model], patch="3%").cells[0].setup.model.build(10)).state_dict(), "w.pth")
    model["weights"] = "w.pth"
    evaluations = [
        {"kind": "certify", "masks": 3},
        {"kind": "feature_drop", "drop": [0, 0.75]},
        {"kind": "patch_drop", "drop": 0},
    ]
    sweep = dict(datasets=[{"name": "digits", "limit": 4}], models=[model], strategies=["greedy"], patch="3%")
    opened = run_here(**sweep, evaluations=evaluations)
    (state,) = opened.states
    assert (state.status, state.cause) == ("done", "")
    assert 24 <= state.training.result["search_passes"] <= 26
    trained = masksweep.load_model("s").model
    loaded = open_cell(plan_of(**sweep)).evaluations.loaded()
    chunk = Chunk(loaded, loaded.images.decode(np.arange(4)))
    expected = trained(chunk.images).detach()
    close = {"rtol": 0, "atol": 0.01 * float(expected.std(dim=0).mean())}  # against what tells the images apart
    torch.testing.assert_close(loaded.scorer().logits(chunk.images, np.zeros((4, 1, 4), int)), expected, **close)
    torch.testing.assert_close(loaded.open_model(chunk.images), expected, **close)
    assert next(opened.image_rows("certify"))["undefended"].to_pylist() == expected.argmax(1).tolist()
    assert next(opened.image_rows("patch_drop"))["prediction"].to_pylist() == expected.argmax(1).tolist()
    for step in opened.sweep.cells[0].evaluations if not arch.startswith("tnt") else ():
        if step.kind == "feature_drop":
            logits = FeatureDrop(drop=step.columns["drop"], site=step.columns["site"]).logits(chunk, chunk.images, 0)
            assert torch.allclose(logits, expected, **close) == (step.columns["drop"] == 0), step.title


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def load(path="w.pth", **settings):
    return inspect_model(Model(**{"arch": "test_resnet", "weights": path} | settings), Path.cwd())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed(state, "module."), "epoch": 3, "best": np.float64(0.5)},
        lambda state: {"model": prefixed(state, "_orig_mod."), "args": argparse.Namespace(lr=0.1)},
        lambda state: {
            "state_dict": {k: v * 0 for k, v in state.items()},
            "state_dict_ema": prefixed(state, "module._orig_mod."),
        },
        None,
    ],
)
def test_wrapped_checkpoints_give_the_same_logits(here, wrap):
    model, images = lively("test_resnet"), torch.randn(2, 3, 32, 32)
    torch.save(wrap(model.state_dict()), "w.pth") if wrap else safetensors.torch.save_file(model.state_dict(), "w.pth")
    assert torch.equal(load().build(10)(images), model(images))


def test_a_checkpoint_never_runs_code(here):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": lively("test_resnet").state_dict(), "extra": Payload()}, "w.pth")
    with pytest.raises(InputError, match="could run code"):
        load()
    assert not (here / "ran").exists()


def test_a_checkpoint_that_does_not_fit_is_refused(here):
    state = lively("test_resnet").state_dict()
    for content, message in (
        ({k: v for k, v in state.items() if k != "bn1.weight"}, "lacks bn1.weight"),
        (state | {"layer1.5.conv1.weight": torch.ones(1)}, "no place in the model for layer1.5"),
        (state | {"bn1.bias": torch.ones(1)}, "another shape for bn1.bias"),
        ({"epoch": 1}, "holds no weights"),
    ):
        torch.save(content, "w.pth")
        with pytest.raises(InputError, match=message):
            load()
    Path("w.pth").write_bytes(Path("w.pth").read_bytes()[:100])
    with pytest.raises(InputError, match="cut off"):
        load()


def test_a_head_of_another_size_and_overwritten_weights(here):
    source, models = lively("test_resnet", num_classes=5), [CNN | {"weights": "w.pth"}]
    torch.save(source.state_dict(), "w.pth")
    plan = plan_of(models=models)
    assert "head of 5 outputs is replaced" in " ".join(plan.notes)
    assert torch.equal(plan.cells[0].setup.model.build(10).bn1.weight, source.bn1.weight)
    with pytest.raises(InputError, match="head of 5 outputs, but the dataset has 10"):
        plan_of(models=models, strategies=None)
    source.bn1.weight.data += 1
    torch.save(source.state_dict(), "w.pth")
    assert not set(step_ids(plan)) & set(step_ids(plan_of(models=models)))


def test_numbered_class_folders_need_an_order(here):
    torch.save(lively("test_resnet", num_classes=11).state_dict(), "w.pth")
    data = {"name": "d", "path": write_folders("d", ("val",), map(str, range(11)), each=1)}
    sweep = {"models": [CNN | {"weights": "w.pth"}], "strategies": None}
    with pytest.raises(InputError, match="class_order"):
        plan_of(datasets=[data], **sweep)
    for order, place in (("numeric", 10), ("alphabetical", 2)):
        assert (
            plan_of(datasets=[data | {"class_order": order}], **sweep).cells[0].setup.data.classes.index("10") == place
        )


def test_an_old_name_resolves_and_preprocessing_follows_the_weights(here):
    model = {"name": "convnext_tiny_in22ft1k", "preprocess": {"std": 0.25}}
    facts = plan_of(datasets=[{"name": "d", "path": write_folders("d")}], models=[model]).cells[0].record().facts
    assert (facts["arch"], facts["tag"], facts["crop"]) == ("convnext_tiny", "fb_in22k_ft_in1k", 0.875)
    assert (facts["mean"], facts["std"]) == ([0.485, 0.456, 0.406], [0.25] * 3)


def test_a_model_from_a_function_beside_the_sweep(here):
    code = (
        "from torch import nn\ndef make(num_classes, width):\n    return nn.Sequential(nn.Flatten(), "
        "nn.Linear(192, width), nn.Linear(width, num_classes))\n"
    )
    (here / "my_models.py").write_text(code)
    model = {"name": "mine", "arch": "my_models:make", "weights": "random", "image_size": 8, "args": {"width": 4}}
    opened = run_here(models=[model], patch="2px")
    assert opened.states[0].status == "done"
    (here / "my_models.py").write_text(code + "# changed\n")
    assert opened.states[0].record.training not in step_ids(plan_of(models=[model], patch="2px"))
    weights = here / "results/steps" / opened.states[0].record.training / "model.safetensors"
    assert "preprocess: {mean" in command("plan", write_sweep(models=[model | {"weights": weights}], patch="2px")).text


@pytest.mark.heavy
def test_dinov2_is_read_from_the_transformers_layout(here):
    info = inspect_model(Model(arch="facebook/dinov2-small"), here, download=True)
    assert (info.size, info.outputs, info.anatomy.heads, info.preprocess.crop) == ((224, 224), None, 6, 0.875)
    raw = safetensors.torch.load_file(info.origin.weights_file(False))
    assert torch.equal(
        info.build(0).blocks[3].attn.qkv.weight[384:768], raw["encoder.layer.3.attention.attention.key.weight"]
    )


@pytest.mark.parametrize("weights", ["saved", "saved/model.safetensors"])
def test_weights_bring_their_class_names_and_preprocessing(here, weights):
    (here / "saved").mkdir()
    safetensors.torch.save_file(lively("test_resnet", num_classes=3).state_dict(), "saved/model.safetensors")
    config = {
        "architecture": "test_resnet",
        "label_names": ["dog", "fox", "cat"],
        "pretrained_cfg": {"mean": [0.1] * 3},
    }
    (here / "saved/config.json").write_text(json.dumps(config))
    data = [{"name": "d", "path": write_folders("d")}]
    setup = plan_of(datasets=data, models=[CNN | {"weights": weights}], strategies=None).cells[0].setup
    assert (setup.class_outputs, list(setup.preprocess.mean)) == ([2, 0], [0.1] * 3)


def test_weights_without_a_head_serve_only_the_evaluations_that_need_none(here):
    state = lively("vit_tiny_patch16_224", img_size=32, num_classes=0, **VIT_ARGS).state_dict()
    safetensors.torch.save_file(state, "w.safetensors")
    sweep = {"models": [TINY | {"weights": "w.safetensors"}], "strategies": None}
    with pytest.raises(InputError, match="no head"):
        plan_of(**sweep)
    (state,) = run_here(**sweep, evaluations=["certify", "attention"]).states
    assert [state.status_of(step) for step in state.record.evaluations] == ["not applicable", "done"]
    assert command("report", "s.yaml").code == 0
