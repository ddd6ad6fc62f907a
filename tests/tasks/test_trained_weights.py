"""Weights are run as they were trained: with their own preprocessing, size, options, classes and channels."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import masksweep
from tasks.core.errors import InputError
from tasks.data.preprocess import Preprocess
from tasks.models import transformers_layout
from tasks.models.inspection import inspect_model
from tasks.models.model import Model, build_model
from tasks.models.training_record import names_in_order
from tests import checkpoint_inputs
from tests.checkpoint_inputs import by_timm
from tests.helpers import CNN, VIT_ARGS, command, lively, plan_of, run_here, write_folders
from tests.inputs import prefixed

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
GIVEN = CNN | {"weights": "w.pth", "preprocess": {"mean": 0.5, "std": 0.5}}
NETS = """
from torch import nn

def flat(outputs, channels=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 32 * 32, outputs))

def follows(num_classes):
    return flat(num_classes)

def one_for_two(num_classes):
    return flat(1 if num_classes == 2 else num_classes)

def fixed(num_classes, outputs):
    return flat(outputs)

def grey_mlp(num_classes):
    return flat(num_classes, channels=1)

def grey_cnn(num_classes):
    return nn.Sequential(nn.Conv2d(1, 3, 1), flat(num_classes))

class OwnGrey(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(*grey_cnn(num_classes))

    def forward(self, images):
        return super().forward(images[:, 2:])
"""


def load(**settings):
    return inspect_model(Model(**{"arch": "test_resnet", "weights": "w.pth"} | settings), Path.cwd())


def setup_for(model, classes=("cat", "dog"), strategy="pretrained", **dataset):
    data = {"name": "d", "path": write_folders(f"d{len(classes)}", classes=classes)} | dataset
    return plan_of(datasets=[data], models=[model], strategies=[strategy]).cells[0].setup


def logits_of(setup, images=IMAGES):
    return setup.model.build(setup.outputs)(images)


def own_model(function, num_classes, **args):
    """The model of one of NETS' functions, and its entry in a sweep, with its weights saved."""
    Path("own_nets.py").write_text(NETS)
    exec(NETS, functions := {})
    model = functions[function](num_classes, **args)
    torch.save(model.state_dict(), "w.pth")
    return model, GIVEN | {"arch": f"own_nets:{function}", "args": args}


# Preprocessing and size


@given(st.lists(st.floats(0.1, 0.9), min_size=6, max_size=6), st.integers(0, 99))
def test_bgr_is_rgb_with_the_pixels_reversed(numbers, seed):
    rgb = Preprocess(mean=numbers[:3], std=numbers[3:])
    bgr = Preprocess.from_timm(json.loads(json.dumps(rgb.model_copy(update={"channels": "bgr"}).to_timm())))
    pixels = torch.randint(256, (1, 3, 2, 2), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    assert torch.equal(bgr.normalise(pixels), rgb.normalise(pixels.flip(1)))
    assert torch.equal(bgr.to_pixels(bgr.normalise(pixels)), pixels)
    assert not bgr.to_pixels(bgr.fill_value("black")).any()
    assert bgr.mean_colour == rgb.mean_colour[::-1]


def test_a_trained_model_keeps_its_preprocessing_on_small_images(here):
    model = CNN | {"preprocess": {"crop": "75%", "channels": "bgr", "mean": [0.1, 0.2, 0.3]}}
    trained = plan_of(models=[model]).cells[0].setup.preprocess
    run_here(name="first", models=[model], datasets=[{"name": "digits", "limit": 10}])
    assert command("save-model", "first", "-o", "saved").code == 0
    children = [{"name": "a", "weights": {"sweep": "first"}}, {"name": "b", "arch": "./saved"}]
    for cell in plan_of(models=[*children, CNN | {"weights": "saved/model.safetensors"}]).cells:
        assert cell.setup.preprocess.identity() == trained.identity()
    image = Image.new("RGB", (32, 32), (255, 0, 0))
    assert torch.equal(
        masksweep.load_model("saved").transform(image), trained.normalise(trained.transform((32, 32))(image))
    )
    with pytest.raises(TypeError, match="channels"):  # it would feed the model RGB
        timm.create_model("local-dir:saved")


@pytest.mark.parametrize(
    ("outputs", "options", "crop"),
    [
        (10, {"crop_pct": 0.75}, 0.75),
        (10, {"val_crop_size": 24, "val_resize_size": 32}, 0.75),
        (10, {}, 1),
        (1000, {"crop_pct": 0.75}, 1),
    ],
)
def test_a_recorded_crop_holds_for_small_images_unless_it_is_imagenets(here, outputs, options, crop):
    state = lively("test_resnet", num_classes=outputs).state_dict()
    torch.save({"model": state, "args": argparse.Namespace(**options)}, "w.pth")
    assert plan_of(models=[GIVEN]).cells[0].setup.preprocess.crop == crop


@pytest.mark.parametrize(
    ("beside", "size"),
    [
        ({"args": {"img_size": 48}}, (48, 48)),
        ({"args": {"img_size": 64, "input_size": [3, 48, 40]}}, (48, 40)),
        ({"args": {"model": "test_resnet", "input_size": 48}}, (48, 48)),
        ({"hyper_parameters": {"image_size": 48}}, (48, 48)),
        ({"input_size": 2048, "args": {"input_size": 784}}, (160, 160)),
    ],
)
def test_a_recorded_size_is_used_unless_one_is_given(here, beside, size):
    torch.save({"state_dict": lively("test_resnet").state_dict()} | beside, "w.pth")
    assert load().size == size
    assert load(image_size=32).size == (32, 32)


@pytest.mark.parametrize(
    ("key", "value", "ours"), [("mean", [123, 116, 103], "mean"), ("crop_mode", "border", "resize")]
)
def test_recorded_preprocessing_that_cannot_be_used_must_be_replaced(here, key, value, ours):
    torch.save({"model": lively("test_resnet").state_dict(), "args": {key: value}}, "w.pth")
    with pytest.raises(InputError, match=f"cannot be used.*Give preprocess: {{{ours}:"):
        plan_of(models=[CNN | {"weights": "w.pth"}])
    plan_of(models=[GIVEN | {"preprocess": {"mean": 0.5, "resize": "squash"}}])


def test_preprocess_is_overridden_by_the_dataset_and_then_the_model(here):
    data, model = {"name": "digits", "preprocess": {"mean": 0.2, "std": 0.2}}, CNN | {"preprocess": {"std": 0.3}}
    plan = plan_of(preprocess={"crop": 0.5, "mean": 0.1, "std": 0.1}, datasets=[data], models=[model])
    preprocess = plan.cells[0].setup.preprocess
    assert (preprocess.crop, preprocess.mean[0], preprocess.std[0]) == (0.5, 0.2, 0.3)


@pytest.mark.parametrize(
    ("kind", "processor", "expected"),
    [
        ("vit", {"size": 224}, {"crop": 1, "resize": "squash", "interpolation": "bilinear"}),
        ("vit", {"size": 256, "do_center_crop": True, "crop_size": 224}, {"crop": 0.875, "resize": "squash"}),
        ("dinov2", {"size": {"shortest_edge": 224}}, {"crop": 1, "resize": "short_side", "interpolation": "bicubic"}),
        ("vit", {"do_rescale": False, "image_mean": 0.5, "image_std": 0.5}, {"mean": (0.5,) * 3}),
        ("vit", {"do_rescale": False, "image_mean": [51] * 3, "image_std": [51] * 3}, {"std": (0.2,) * 3}),
        ("vit", {"rescale_factor": 2 / 255, "image_mean": 1, "image_std": 1}, {"mean": (0.5,) * 3}),
    ],
)
def test_a_transformers_processor_is_followed(kind, processor, expected):
    config = {"model_type": kind, "image_size": 224, "patch_size": 16, "hidden_size": 8, "mlp_ratio": 4}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    preprocess = Preprocess.from_timm(transformers_layout.describe(config, processor)["pretrained_cfg"])
    assert {key: getattr(preprocess, key) for key in expected} == expected


# Options of timm's train.py


@pytest.mark.parametrize(
    ("arch", "options", "args"),
    [
        ("test_resnet", {"gp": "avg", "bn_eps": None, "model_kwargs": {"drop_rate": 0.1}}, {}),
        ("test_resnet", {"model_kwargs": {"act_layer": "silu"}}, {"act_layer": "silu"}),
        ("test_efficientnet", {"bn_eps": 0.1}, {"bn_eps": 0.1}),
    ],
)
def test_options_that_change_the_forward_pass_are_applied(here, arch, options, args):
    model = lively(arch, **args)
    content = {"arch": arch, "version": 2, "args": argparse.Namespace(model=arch, **options)}
    torch.save(content | {"state_dict": model.state_dict()}, "w.pth")
    assert load(arch=arch).architecture.args == args
    assert torch.equal(load(arch=arch).build(10)(IMAGES), model(IMAGES))


def test_the_recorded_model_gives_its_tag_and_must_have_the_same_layers(here):
    state = lively("vit_tiny_patch16_224", **VIT_ARGS, img_size=32).state_dict()

    def trained_as(name, arch):
        torch.save({"arch": name, "version": 2, "args": {"model": name}, "state_dict": state}, "w.pth")
        return load(arch=arch, args=VIT_ARGS)

    assert trained_as("vit_base_patch16_224.mae", "vit_base_patch16_224").preprocess.mean == (0.485, 0.456, 0.406)
    assert trained_as("deit_tiny_patch16_224", "vit_tiny_patch16_224").size == (32, 32)
    with pytest.raises(InputError, match="Write arch: vit_base_patch16_clip_quickgelu_224"):
        trained_as("vit_base_patch16_clip_quickgelu_224", "vit_base_patch16_clip_224")


# EMA weights


@pytest.mark.parametrize("key", ["ema_state_dict", "EMA", "model_ema_state_dict", "emaModel"])
def test_ema_weights_are_used_under_a_new_id(here, key):
    plain, averaged = lively("test_resnet"), lively("test_resnet")
    averaged.fc.bias.data += 1
    parameters = {name: value.data for name, value in averaged.named_parameters()}  # no BatchNorm statistics
    torch.save({"model": plain.state_dict(), key: prefixed("module.", parameters), "ema_config": {"decay": 1}}, "w.pth")
    info, other = load(), load(use_ema=False)
    assert torch.equal(info.build(10)(IMAGES), averaged(IMAGES))
    assert torch.equal(other.build(10)(IMAGES), plain(IMAGES))
    assert other.identity().keys() == {"name", "args", "size", "weights"}
    assert info.identity() != other.identity()
    as_once_stored = replace(info.origin, any_ema_key=False)  # whose certificates were the plain weights'
    assert torch.equal(build_model(info.architecture, 10, 0, as_once_stored, info.digest)(IMAGES), plain(IMAGES))


def test_ema_weights_without_names_are_not_passed_over(here):
    model = lively("test_resnet")
    torch.save({"model": model.state_dict(), "ema_state": {"shadow_params": list(model.parameters())}}, "w.pth")
    with pytest.raises(InputError, match="use_ema: false"):
        load()
    assert torch.equal(load(use_ema=False).build(10)(IMAGES), model(IMAGES))


# Classes


@given(st.permutations(["ant", "bee", "7", "cow"]))
def test_every_form_of_class_names_gives_their_order(names):
    places = sorted(range(4), key=names.__getitem__)
    forms = [names, np.array(names), {names[k]: k for k in places}, {k: names[k] for k in places}]
    for form in [*forms, {str(k): names[k] for k in places}]:
        assert names_in_order(form) == tuple(names)


def test_a_stated_class_order_wins(here):
    weights = lively("test_resnet", num_classes=2)
    model, classes = by_timm(here, weights), ("Bee", "ant")
    assert setup_for(model, classes).class_outputs == [1, 0]
    assert setup_for(model, classes, class_order="alphabetical").class_outputs is None
    assert setup_for(by_timm(here, weights, dataset="torch/folder"), classes).class_outputs is None
    torch.save({"model": weights.state_dict(), "classes": ["ant", "Bee"]}, "w.pth")
    assert setup_for(GIVEN, classes).class_outputs == [1, 0]
    assert setup_for(GIVEN, classes, class_order=["Bee", "ant"]).class_outputs is None


def test_timms_order_settles_numbered_folders(here):
    model = by_timm(here, lively("test_resnet", num_classes=3))
    setup = setup_for(model, ("1", "2", "10"))
    assert (setup.data.classes, setup.class_outputs) == (["1", "2", "10"], None)


def test_a_class_map_that_is_not_there_is_asked_for(here):
    model = by_timm(here, lively("test_resnet", num_classes=2), class_map="/gone/map.txt")
    with pytest.raises(InputError, match="class map /gone/map.txt"):
        setup_for(model)
    Path("map.txt").write_text("dog\ncat\n")
    assert setup_for(model).class_outputs == [1, 0]


def test_a_replaced_head_is_refused_where_its_hidden_layers_would_matter(here):
    state = lively("test_convnext").state_dict()
    torch.save({key.replace("head.fc.", "head.fc.1."): value for key, value in state.items()}, "w.pth")
    with pytest.raises(InputError, match="'head.fc' has been replaced by a Sequential"):
        load(arch="test_convnext")


@pytest.mark.parametrize("name", ["arrays.npz", "renamed.pth"])
def test_numpy_arrays_are_not_called_a_damaged_file(here, name):
    with Path(name).open("wb") as file:
        np.savez(file, kernel=np.ones(3))
    with pytest.raises(InputError, match="NumPy or Flax"):
        load(weights=name)


# One logit


def test_one_logit_is_kept_for_two_classes_alone(here):
    model = lively("test_resnet", num_classes=1)
    torch.save(model.state_dict(), "w.pth")
    for strategy in ("pretrained", "plain"):
        setup = setup_for(GIVEN, strategy=strategy)
        torch.testing.assert_close(logits_of(setup), torch.cat([torch.zeros(2, 1), model(IMAGES)], 1))
        assert "one_logit" in setup.model.identity()
    assert "one_logit" not in setup_for(GIVEN, "abc", "plain").model.identity()
    with pytest.raises(InputError, match="one logit, which tells two classes apart, but the dataset has 3"):
        setup_for(GIVEN, "abc")


def test_a_saved_one_logit_model_loads_in_timm(here):
    run_here(**checkpoint_inputs.one_logit_for_two_classes(here)["sweep"])
    assert command("save-model", "s.yaml", "-o", "saved").code == 0
    theirs = timm.create_model("local-dir:saved", pretrained=True).eval()
    assert torch.equal(theirs(IMAGES), masksweep.load_model("saved").model(IMAGES))


@pytest.mark.parametrize(("function", "args"), [("follows", {}), ("one_for_two", {}), ("fixed", {"outputs": 1})])
def test_a_functions_one_logit_is_two_classes(here, function, args):
    model, entry = own_model(function, 1, **args)
    logits = logits_of(setup_for(entry))
    torch.testing.assert_close(logits[:, 1] - logits[:, 0], model(IMAGES)[:, 0])
    with pytest.raises(InputError, match="but the dataset has 3 classes"):
        setup_for(entry, "abc")


def test_a_head_that_ignores_num_classes_is_measured(here):
    _, entry = own_model("fixed", 0, outputs=3)
    assert setup_for(entry, "abc").outputs == 3
    assert setup_for(entry, "ab", "plain").outputs == 3
    with pytest.raises(InputError, match="Make its head follow num_classes"):
        setup_for(entry, "abcd", "plain")
    with pytest.raises(InputError, match="always gives 3 outputs, and the dataset has 4"):
        setup_for(entry, "abcd")


# One input channel


def test_one_channel_is_trained_certified_occluded_and_saved(here):
    sweep = checkpoint_inputs.one_input_channel(here)["sweep"]
    sweep["datasets"][0]["holdout"] = "50%"
    sweep["models"] = [CNN | {"weights": "w.pth"}]  # the stem shows the one channel
    evaluations = [{"kind": "certify", "masks": 2}, {"kind": "patch_drop", "drop": 0.5}]
    evaluations.append({"kind": "feature_drop", "drop": 0.5, "site": 1})
    (state,) = run_here(**sweep | {"strategies": ["greedy"], "evaluations": evaluations}).states
    assert {state.status_of(step) for step in state.record.evaluations} == {"done"}
    assert command("save-model", "s.yaml", "-o", "saved").code == 0
    saved = masksweep.load_model("saved")
    photograph = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
    colour, grey = (saved.transform(image)[None] for image in (photograph, photograph.convert("L")))
    theirs = timm.create_model("local-dir:saved", pretrained=True).eval()
    assert torch.equal(saved.model(grey), theirs(grey[:, :1]))
    torch.testing.assert_close(saved.model(colour), saved.model(grey), atol=0, rtol=0.01)
    assert len(saved.defended(colour)) == 1


@pytest.mark.parametrize("function", ["grey_cnn", "grey_mlp"])
def test_a_function_with_one_channel_gets_grey(here, function):
    model, entry = own_model(function, 2)
    grey = IMAGES[:, :1]
    assert torch.equal(logits_of(setup_for(entry), grey.repeat(1, 3, 1, 1)), model(grey))
    with pytest.raises(InputError, match="preprocess.mean takes one number"):
        setup_for(entry | {"preprocess": {"mean": [0.1, 0.2, 0.3], "std": 1}})


def test_a_function_that_makes_its_own_grey_gets_colour(here):
    model, entry = own_model("OwnGrey", 2)
    assert torch.equal(logits_of(setup_for(entry)), model(IMAGES))
