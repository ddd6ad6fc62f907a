"""A model that is not a function of one image is refused, and no token path lets a masked pixel through."""

import random

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import masksweep
from tasks.defences.mask_sets import covering_set
from tasks.models.windows import WindowedViT
from tasks.scoring import reuse
from tasks.scoring.audit import AuditFailed
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.token_scorers import SHARED_WINDOWS, scorer_for
from tests import impure_models
from tests.helpers import VIT_ARGS, WINDOWED, lively, plan_of
from tests.impure_models import FAULTS, PURE, Fault, Scaled

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@settings(max_examples=60)
@given(st.integers(0, 10**9))
def test_a_random_impure_model_is_refused_or_gets_the_plain_models_verdicts(seed):
    assert impure_models.check(seed) in ("refused", "agreed")


def linear_with(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 3), *last)


@pytest.mark.parametrize("offset", [[0, 0, 0], [0, 0, 1e8], [0, -1e8, 0]], ids=["plain", "1e8", "-1e8"])
@pytest.mark.parametrize("kind", [kind for kind in FAULTS if kind not in PURE])
def test_each_fault_is_refused_whatever_the_size_of_another_logit(kind, offset):
    model = linear_with(Fault(kind, 0.1, random.Random(0)), Scaled(1, torch.tensor(offset)))
    with pytest.raises(masksweep.InputError, match="function of one image"):
        masksweep.certify(model, IMAGES, [0, 1, 2], patch="3px", masks=3)


def test_a_leak_far_below_rounding_is_refused():
    with pytest.raises(masksweep.InputError, match="other images of its batch"):
        masksweep.DefendedModel(linear_with(Fault("previous_image", 1e-12, random.Random(0))), "3px")(IMAGES)


def test_library_layers_that_take_the_batch_for_a_sequence_are_refused():
    tokens = nn.Flatten(1, 2), nn.TransformerEncoderLayer(16, 2, 16), nn.Flatten(), nn.Linear(768, 3)
    with pytest.raises(masksweep.InputError, match="other images of its batch"):
        masksweep.DefendedModel(nn.Sequential(*tokens), "3px")(IMAGES)


def test_a_cache_and_the_last_calls_activations_are_no_state():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.table = nn.Linear(768, 3), None

        def forward(self, x):
            assert not x.isnan().any()
            self.table = torch.linspace(0, 1, 768) if self.table is None else self.table
            self.features, self.batch = x.flatten(1) + self.table, len(x)
            return self.head(self.features)

    rows = masksweep.certify(model := Caching(), IMAGES, [0, 1, 2], patch="3px", masks=3)
    assert rows["undefended"].tolist() == model(IMAGES).argmax(1).tolist()


def test_a_huge_logit_hides_no_fault_from_the_audit(monkeypatch):
    model = lively("test_resnet")
    model.fc.bias.data[0] = -1e8
    scorer, boxes = ViewScorer(model, techniques=Techniques(reuse=True)), covering_set((32, 32), (5, 5), 3).boxes
    monkeypatch.setattr(reuse._Pass, "run", lambda self, pixels, run=reuse._Pass.run: run(self, pixels.clamp(max=5)))

    def score(value):
        for group in scorer.groups(torch.full((1, 3, 32, 32), value), boxes):
            group.score(*np.zeros((3, 1), int))

    score(0.1)
    with pytest.raises(AuditFailed):
        score(9.0)


class CentredOverTokens(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True))


class PassesForTorchs(CentredOverTokens):
    __module__ = "torch.nn.modules.normalization"


def windowed_vit(norm):
    model = lively("vit_tiny_patch16_224", img_size=32, **VIT_ARGS | {"patch_size": 4})
    model.patch_embed.norm = norm
    return masksweep.windowed(model, "8x1")


def logits_under_a_mask(scorer, patch):
    """Return one view's logits from each of the scorer's entry points, with the value `patch` under its mask."""
    image = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    boxes = covering_set((32, 32), (5, 5), 6, scorer.unit((32, 32))).boxes
    image[..., 8:16, : boxes[0, 3]], first = patch, np.zeros(1, int)
    scored = [group.score(first, first, first) for group in scorer.groups(image, boxes)]
    return torch.cat(
        [*scored, scorer.logits(image, boxes[None, :1]), scorer.with_gradients(image, first, boxes[None, :1])]
    )


MIXING = {
    "group norm": lambda: nn.GroupNorm(1, 64),
    "two-dimensional layer norm": lambda: nn.LayerNorm((64, 16)),
    "subclass": lambda: CentredOverTokens(16),
    "subclass in torch's name": lambda: PassesForTorchs(16),
}


@pytest.mark.parametrize("norm", MIXING)
def test_a_patch_under_a_mask_cannot_change_a_windowed_view(norm):
    scorer = scorer_for(windowed_vit(MIXING[norm]()))
    assert torch.equal(logits_under_a_mask(scorer, 0.0), logits_under_a_mask(scorer, 50.0))
    assert SHARED_WINDOWS not in scorer.fast_paths()


def test_a_norm_of_each_token_keeps_the_shared_windows():
    scorer = scorer_for(windowed_vit(timm.layers.LayerNorm(16)))
    assert torch.equal(logits_under_a_mask(scorer, 0.0), logits_under_a_mask(scorer, 50.0))
    assert SHARED_WINDOWS in scorer.fast_paths()


def test_the_direct_test_finds_a_leak_that_the_layers_classes_do_not_show(monkeypatch):
    monkeypatch.setattr(WindowedViT, "keeps_windows_apart", True)
    scorer = scorer_for(windowed_vit(nn.GroupNorm(1, 64)))
    assert torch.equal(logits_under_a_mask(scorer, 0.0)[:2], logits_under_a_mask(scorer, 50.0)[:2])
    assert "one window reach" in scorer.dropped[SHARED_WINDOWS]


@pytest.mark.parametrize(("norm", "is_redone"), [("layernorm", False), ("groupnorm1", True)])
def test_only_a_windowed_model_that_mixes_its_tokens_has_its_steps_redone(here, norm, is_redone):
    args = {"patch_size": 4, "embed_dim": 64, "depth": 1, "num_heads": 2, "embed_norm_layer": norm}
    (cell,) = plan_of(models=[WINDOWED | {"args": args}], strategies=["rand_6x6"], evaluations=["certify"]).cells
    assert ["shared_windows" in step.identity for step in (cell.training, *cell.evaluations)] == [is_redone] * 2
