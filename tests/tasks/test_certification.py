"""Tests of the defences' predictions and certificates, against published cases and a literal implementation."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks import literal
from tasks.core.errors import InputError
from tasks.defences.defended_model import DefendedModel
from tasks.defences.detection import Detector
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.defences.smoothing import Smoothing
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import ViewScorer
from tests.defences import cases_in, on_known_views


def judge(full, label, margins, exhaustive=False, challenger=False):
    """Run double masking on a full table of predictions. Return its label, failing pair and the pairs it scored."""
    defence = DoubleMasking(np.zeros((len(full), 4), int), challenger=challenger)
    top = np.zeros(defence.views.count, int)
    top[defence.pair_views] = full
    found, asked = on_known_views(defence, top, label, margins=margins, exhaustive=exhaustive)
    return found.defended, found.failing_pair, [(i, j) for i, j in defence.views.members[asked].tolist() if i != j]


def test_published_verdicts(shared):
    cases = cases_in(shared, "double_masking")
    assert len(cases) == 120
    # In these two, classes 0 and 1 tie for the majority. The published code breaks ties with NumPy's argsort, which
    # gives 0 with AVX and 1 without. Our rule, the highest class, does not depend on the processor.
    for tied in (cases[13], cases[113]):
        assert np.bincount(np.diagonal(tied["predictions"])).tolist() == [3, 3, 1, 2]
        assert tied["defended"] in (0, 1)
        tied["defended"] = 1
    for case, exhaustive in itertools.product(cases, (False, True)):
        full = np.array(case["predictions"])
        defended, failing, _ = judge(full, case["label"], np.random.default_rng(0).random(len(full)), exhaustive)
        assert (defended, failing is None) == (case["defended"], case["certified"])
        assert failing is None or full[failing] != case["label"]
        assert literal.defended(full) == case["defended"]


def test_published_challenger_games(shared):
    for case, game in zip(cases_in(shared, "double_masking"), cases_in(shared, "challenger"), strict=True):
        full = np.array(case["predictions"])
        defended, failing, _ = judge(full, case["label"], np.zeros(len(full)), challenger=True)
        assert (defended, failing is None) == (game["defended"], case["certified"])


def test_a_challenger_game_needs_under_two_views_per_mask():
    defence = DoubleMasking(np.zeros((36, 4), int), challenger=True)
    top = np.random.default_rng(0).integers(1000, size=defence.views.count)
    assert 60 < len(on_known_views(defence, top)[1]) <= 2 * 36 - 1


def test_published_alerts_and_verdicts(shared):
    for case, rule in itertools.product(cases_in(shared, "detection"), ("minority_reports", "hicert")):
        detector = Detector(np.zeros((len(case["one_mask"]), 4), int), rule, case["threshold"])
        top, confidence = np.array([case["undefended"], *case["one_mask"]]), np.array([1, *case["confidence"]])
        found, _ = on_known_views(detector, top, case["label"], confidence=confidence)
        assert {"alert": found.alert, "certified": found.certified} == case[rule]


def test_published_votes(shared):
    for case in cases_in(shared, "smoothing"):
        smoothing = Smoothing((1, case["width"]), case["patch"], case["band"], 1)
        found, _ = on_known_views(smoothing, np.array([0, *case["votes"]]), case["label"])
        assert all(getattr(found, key) == case[key] for key in ("defended", "certified", "certified_by_margin"))


def test_bands_are_counted_by_position_and_not_by_the_published_formula():
    assert Smoothing((224, 224), 32, 19, 10).touched.sum(axis=1).max() == 6


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.integers(1, 12), st.sampled_from([0, 0.02, 0.3]), st.integers(0, 2))
def test_early_exit_equals_the_whole_table(seed, masks, noise, captured):
    rng = np.random.default_rng(seed)
    full = np.triu(np.where(rng.random((masks, masks)) < noise, rng.integers(3, size=(masks, masks)), 0))
    full = np.maximum(full, full.T)
    for mask in rng.integers(masks, size=captured):
        full[mask] = full[:, mask] = rng.integers(3)
    defended, failing, _ = judge(full, 0, rng.random(masks))
    assert (defended, failing is None) == (literal.defended(full), not full.any())


def test_pairs_go_by_margin_and_stop_at_the_first_wrong_round():
    full, margins = np.zeros((36, 36), int), np.arange(36.0)[::-1]
    full[34, 35] = full[35, 34] = 1
    assert judge(full, 0, margins) == (0, (34, 35), [(34, 35), (33, 35)])
    assert judge(np.ones((36, 36), int), 0, margins)[2] == []


class Voter(nn.Module):
    """A classifier that is linear in the pixels, so that a strong enough patch can force any label."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.linear = nn.Linear(64, 3)
        self.linear.bias.data = torch.tensor([0.6, 0.0, 0.0])

    def forward(self, x):
        return self.linear(x.flatten(1))


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 3), st.integers(2, 4))
def test_no_patch_moves_a_certified_image(seed, height, width, count):
    model, masks = Voter(seed), covering_set((8, 8), (height, width), count)
    scorer, images = ViewScorer(model), torch.randn(40, 1, 8, 8) * 0.5
    certified = [c.certified for c in DoubleMasking(masks.boxes).certify(scorer, images, np.zeros(40, int))]
    assert any(certified)
    image = images[certified.index(True)]
    weights, attacked = model.linear.weight.detach().view(3, 1, 8, 8), []
    for top, left in itertools.product(range(9 - height), range(9 - width)):
        area = np.s_[:, top : top + height, left : left + width]
        strongest = [scale * (weights[target] - weights[0])[area].sign() for target in (1, 2) for scale in (3, 1000)]
        for content in [*strongest, torch.randn(1, height, width) * 30]:
            attacked.append(image.clone())
            attacked[-1][area] = content
    attacked = torch.stack(attacked)
    assert model(attacked).argmax(1).any(), "the patches must fool the bare model"
    assert not DoubleMasking(masks.boxes).predict(scorer, attacked).any()


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_rows_match_the_literal_loop_at_any_batch_size(batch_size):
    model, masks, images = Voter(1), covering_set((8, 8), (2, 2), 3), torch.randn(60, 1, 8, 8)
    tables, labels = literal.tables(model, images, masks.boxes), np.zeros(60, int)
    ours = DoubleMasking(masks.boxes).certify(
        ViewScorer(model, techniques=Techniques(batch_size=batch_size)), images, labels
    )
    alone = [DoubleMasking(masks.boxes).certify(ViewScorer(model), image[None], labels[:1])[0] for image in images[:8]]
    assert [(c.defended, c.certified) for c in ours] == [(literal.defended(t), not t.any()) for t in tables]
    assert [(c.passes, c.failing_pair) for c in ours[:8]] == [(c.passes, c.failing_pair) for c in alone]
    assert 0 < sum(c.certified for c in ours) < 60


def test_a_6x6_certificate_is_666_views_and_the_clean_image():
    """The scorer's own checks add a sample of 3 views, and the clean image before and after."""
    model, seen = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 2)), []
    model[1].bias.data[0] = 100
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    scorer = ViewScorer(model)
    image = torch.rand(1, 1, 32, 32)
    scorer.prepare(image)
    seen.clear()
    (certificate,) = DoubleMasking(covering_set((32, 32), (5, 5), 6).boxes).certify(scorer, image, np.zeros(1, int))
    assert (certificate.certified, certificate.passes, sum(seen)) == (True, 666, 667 + 3 + 2)


def test_nan_logits_never_certify():
    model = Voter(0)
    model.linear.bias.data[:] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        DefendedModel(model, "2px", 3).certify(torch.rand(1, 1, 8, 8), [0])


def test_the_defended_model_follows_its_weights_and_leaves_the_mode_alone():
    model = nn.Sequential(nn.Conv2d(1, 3, 8), nn.BatchNorm2d(3), nn.Flatten()).train()
    defended, images = DefendedModel(model, "2px", 3), torch.rand(5, 1, 8, 8)
    for label in (1, 2):
        model[1].bias.data[label] = 100.0 * label
        assert defended(images).tolist() == [label] * 5
    model[2] = nn.Sequential(nn.Flatten(), nn.Threshold(150, 150), nn.Softmin(dim=1))
    assert defended(images).tolist() == [0] * 5, "a swapped layer must not leave a stale twin"
    assert model.training
    assert not model[1].running_mean.any()
