"""Tests of what a plug-in defence gets from `Views`, against plain forward passes and the built-in double masking."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import masksweep
from benchmarks import literal
from tasks.core.sizes import PIXELS
from tasks.defences import plugin_certifier
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import REUSE, ViewScorer
from tests.helpers import VIT_ARGS, lively
from tests.standin import StandIn


class Pairs(masksweep.Defence):
    """Double masking as a user would write it, which scores pairs only for the images that need them."""

    kind = "pairs"
    promise = "right"

    def one_mask(self, views):
        return views.logits(views.mask_set(3).boxes[:, None]).argmax(-1).cpu().numpy()

    def tables(self, views):
        boxes = views.mask_set(3).boxes
        pairs = boxes[np.indices((len(boxes),) * 2).reshape(2, -1).T]
        return views.logits(pairs).argmax(-1).cpu().numpy().reshape(-1, len(boxes), len(boxes))

    def predict(self, views):
        top = self.one_mask(views)
        labels, is_split = top[:, 0].copy(), (top != top[:, :1]).any(axis=1)
        labels[is_split] = list(map(literal.defended, self.tables(views[is_split])))
        return labels

    def certify(self, views, labels):
        certified = (self.one_mask(views) == labels[:, None]).all(axis=1)
        certified[certified] = (self.tables(views[certified]) == labels[certified, None, None]).all(axis=(1, 2))
        return certified


def varied(name, **options):
    """Return a random model whose labels vary, with images and its own labels for them."""
    model = lively(name, num_classes=3, **options)
    images = torch.randn(24, 3, 1, 1) * 2 + torch.randn(24, 3, 32, 32)
    with torch.no_grad():
        model.get_classifier().bias -= model(images).mean(dim=0)
    labels = model(images).argmax(dim=1).numpy()
    labels[:8] = (labels[:8] + 1) % 3
    return model, images, labels


@pytest.mark.parametrize("kind", ["cnn", "filled", "dropped", "windowed"])
def test_double_masking_as_a_plug_in_gives_the_built_in_verdicts(kind, monkeypatch):
    monkeypatch.setattr(plugin_certifier, "MOST_KEPT_LOGITS", 46 * 131 * 7)
    vit = {"name": "vit_tiny_patch16_224", "img_size": 32} | VIT_ARGS | {"patch_size": 4}
    model, images, labels = varied("test_resnet") if kind == "cnn" else varied(**vit)
    if kind == "windowed":
        model = masksweep.windowed(model, "2x2")
    common = {"patch": "3px", "fill": "drop" if kind == "dropped" else 0.0}
    ours = masksweep.certify(model, images, labels, defence=Pairs(), **common)
    built_in = masksweep.certify(model, images, labels, masks=3, **common)
    columns = ["undefended", "defended", "certified"]
    assert ours[columns].equals(built_in[columns])
    assert 0 < ours["certified"].sum() < len(ours)
    assert set(ours["passes"]) <= {9, 45}


@pytest.mark.parametrize("device", ["cpu", "stand-in"])
def test_each_view_is_scored_once_with_reused_activations(device):
    model, images, labels = varied("test_resnet")
    certifier = Pairs().build("3px", (32, 32), PIXELS)
    expected = [one.certified for one in certifier.certify(ViewScorer(model), images, labels)]
    with StandIn() as card:
        scorer = ViewScorer(model if device == "cpu" else model.to(card.device), techniques=Techniques(reuse=True))
        found = certifier.certify(scorer, images, labels)
    assert [one.certified for one in found] == expected
    assert scorer.passes == sum(1 + one.passes for one in found)
    assert {one.passes for one in found} == {9, 45}
    assert REUSE in scorer.fast_paths()


@settings(max_examples=25)
@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(0, 4), st.booleans())
def test_any_boxes_give_the_plain_models_logits(seed, count, masks, per_image):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(2 * 6 * 10, 4)).eval()
    images = torch.randn(3, 1, 8, 12)
    boxes = np.random.default_rng(seed).integers(-3, 15, size=(3 if per_image else 1, count, masks, 4))
    seen = []

    class Looks(Pairs):
        def predict(self, views):
            if len(views) == len(images):
                seen.append(views.logits(boxes if per_image else boxes[0]))
            return np.zeros(len(views), int)

    masksweep.DefendedModel(model, "2px", defence=Looks())(images)
    for image, view in np.ndindex(3, count):
        expected = literal.forward(model, images[image : image + 1], boxes[image % len(boxes), view].clip(min=0))
        torch.testing.assert_close(seen[0][image, view], expected[0], atol=1e-5, rtol=0)


def test_a_certificate_that_is_wrong_without_a_patch_is_refused():
    class Generous(Pairs):
        def certify(self, views, labels):
            return np.ones(len(views), bool)

    model, images, labels = varied("test_resnet")
    with pytest.raises(masksweep.InputError, match="pairs is unsound.* even without a patch"):
        masksweep.certify(model, images, labels, patch="3px", defence=Generous())


def test_an_alert_earns_no_certificate_on_an_image_that_the_model_gets_wrong():
    class Alarm(masksweep.Defence):
        kind = "alarm"
        promise = "right or an alert"

        def predict(self, views):
            return np.full(len(views), masksweep.ALERT)

        def certify(self, views, labels):
            return np.ones(len(views), bool)

    model, images, labels = varied("test_resnet")
    rows = masksweep.certify(model, images, labels, patch="3px", defence=Alarm())
    assert rows["certified"].equals(rows["undefended"] == rows["label"])
    assert not rows["certified"].all()


def test_a_random_model_and_nan_logits_are_refused():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) + torch.randn(len(x), 2)

    with pytest.raises(masksweep.InputError, match="random"):
        masksweep.DefendedModel(Noisy(64, 2), "2px", defence=Pairs())(torch.rand(2, 1, 8, 8))
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].bias.data[0] = torch.nan
    with pytest.raises(masksweep.InputError, match="NaN"):
        masksweep.DefendedModel(model, "2px", defence=Pairs())(torch.rand(2, 1, 8, 8))
