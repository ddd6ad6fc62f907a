"""Tests that a run refuses weights that score at chance, and a split that is mostly unreadable."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import masksweep
from tasks.evaluations.chance_guard import BY_LUCK, beats_chance
from tests import inputs
from tests.helpers import CNN, command, without_ray, write_folders, write_sweep


def run(*overrides):
    """Run s.yaml in this process, and return the exit code and the output joined into one line."""
    with without_ray():
        done = command("run", "s.yaml", *overrides)
    done.text = " ".join(done.text.split())
    return done


def given_weights(here, model, each=20, names=inputs.NAMES, **sweep):
    """Write a folder of images, the model's weights, and a sweep that evaluates those weights without training."""
    inputs.images(here, "data/{c}/{i}.png", names, each)
    torch.save(model.state_dict(), here / "w.pth")
    keys = {"datasets": [{"name": "d", "path": "data"}], "models": [inputs.CNN | {"weights": "w.pth"}]}
    write_sweep(strategies=None, **keys | {"evaluations": [{"kind": "certify", "masks": 2}]} | sweep)


def accuracy():
    return masksweep.results("s").query("metric == 'undefended_accuracy'")["value"].item()


@pytest.mark.parametrize("outputs", [(2, 0, 1), (0, 2, 1)])
def test_weights_in_an_order_of_their_own_are_told_the_setting_that_fits(here, outputs):
    given_weights(here, inputs.reader(outputs))
    refused = run()
    assert refused.code == 1
    assert not list(here.glob("results/steps/*"))
    order = re.search(r"100% with the classes in another order. Write class_order: (\[.*?\])", refused.text)[1]
    assert [json.loads(order).index(name) for name in inputs.NAMES] == list(outputs)
    assert run(f"datasets.0.class_order={order}").code == 0
    assert accuracy() == 1


def test_two_classes_that_have_changed_places_are_found_although_the_rest_are_correct(here):
    given_weights(here, inputs.reader((0, 1, 3, 2)), names=[*inputs.NAMES, "doe"])
    text = run().text
    assert "classify 40 of 80 images correctly. They score 100%" in text
    assert 'Write class_order: ["ant", "bee", "doe", "cow"]' in text


def test_timms_order_is_named(here):
    given_weights(here, inputs.reader(), names=["ant", "Bee", "cow"])
    assert "Write class_order: natural on the dataset" in run().text


def test_weights_for_swapped_channels_are_told_so(here):
    given_weights(here, inputs.reader(examples=[inputs.pixels(k)[..., ::-1] for k in range(3)]))
    assert "100% with red and blue swapped. Write preprocess: {channels: bgr} on the model" in run().text
    assert run("models.0.preprocess.channels=bgr").code == 0
    assert accuracy() == 1


def constant():
    """Return a model that always predicts class 1."""
    model = inputs.reader()
    model.fc.bias.data[1] = 1e3
    return model


def test_weights_that_nothing_fits_get_the_usual_causes_and_a_way_on(here):
    given_weights(here, constant(), evaluations=[{"kind": "patch_drop", "drop": 0.9}])
    refused = run()
    assert refused.code == 1
    assert "classify 20 of 60 images correctly, where guessing would get about 20. The usual causes" in refused.text
    assert run("models.0.allow_chance=true").code == 0


def test_the_commonest_class_is_chance_too(here):
    given_weights(here, constant(), each=10)
    for number in range(100, 400):
        inputs.write(here / f"data/bee/{number}.png", inputs.encoded(1, number))
    assert "where guessing would get about 310" in run().text


def test_images_of_one_class_that_are_mostly_correct_are_not_chance(here):
    given_weights(here, inputs.reader(), each=0)
    for number in range(300):
        inputs.write(here / f"data/ant/{number}.png", inputs.encoded(int(number % 4 == 0), number))
    for name in inputs.NAMES:
        (here / "data" / name).mkdir(exist_ok=True)
    assert run("evaluations.0.masks=1").code == 0
    assert accuracy() == 0.75


def test_stored_results_at_chance_are_not_served_either(here):
    given_weights(here, constant())
    assert run("models.0.allow_chance=true").code == 0
    refused = run()
    assert refused.code == 2
    assert "guessing" in refused.text
    assert "0 steps to run" in run("models.0.allow_chance=true").text


@pytest.mark.parametrize("case", ["sound", "few images", "random", "hard study"])
def test_what_the_guard_lets_through(here, case):
    sweep = {"random": {"models": [CNN]}, "hard study": {"evaluations": [{"kind": "patch_drop", "drop": 1}]}}
    model, each = (constant(), 3) if case == "few images" else (inputs.reader(), 20)
    given_weights(here, model, each, **sweep.get(case, {}))
    assert [run().code, run().code] == [0, 0]


@given(st.integers(1, 600), st.floats(0, 1), st.floats(0.001, 0.999))
def test_luck_is_the_binomial_tail(images, share, chance):
    hits = round(share * images)
    tail = stats.binom.sf(hits - 1, images, chance)
    assert np.isclose(tail, BY_LUCK) or beats_chance(hits, images, chance) == (tail < BY_LUCK)


@pytest.mark.parametrize(("split", "role"), [("val", "evaluation"), ("train", "training")])
def test_skipping_has_a_ceiling(here, split, role):
    for path in list(write_folders("d", each=10).glob(f"{split}/dog/*"))[:8]:
        path.write_bytes(path.name.encode())
    write_sweep(
        datasets=[{"name": "d", "path": "d", "on_corrupt": "skip"}], evaluations=[{"kind": "certify", "masks": 1}]
    )
    refused = run()
    assert refused.code == 1
    assert f"8 of the 20 {role} images cannot be read, which is over the 5%" in refused.text
    assert run("datasets.0.max_skipped=40%").code == 0
    assert f"8 of the 20 {role} images cannot be read" in run().text
