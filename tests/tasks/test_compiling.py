"""`torch.compile` of a scorer's model, on the stand-in GPU.

Every model here is admitted by its real structure, and really traced by PyTorch's compiler. One test also generates
and builds the kernels. The others skip that step, which takes most of the time and does not affect what they check.
"""

import gc
import shutil
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.scoring import fast_paths
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import COMPILED, REUSE, ViewScorer
from tasks.scoring.twins import CLASS_TOKEN, FUSED
from tests.helpers import lively
from tests.standin import StandIn

pytestmark = pytest.mark.heavy
IMAGES = torch.randn(11, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def linear_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 5))


@pytest.fixture
def without_kernels(monkeypatch):
    """Make `torch.compile` run the graph that it has traced, instead of generating kernels for it."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


def scored(model, card, images=IMAGES, **options):
    """Score the images with compilation allowed, check the logits, and return the scorer."""
    expected = model(images).detach()
    scorer = ViewScorer(model.to(card.device), techniques=Techniques(**{"compile": True, "batch_size": 4} | options))
    torch.testing.assert_close(scorer.logits(images).cpu(), expected)
    return scorer


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_librarys_model_is_admitted_compiled_to_kernels_and_then_freed():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 5))
    weight = weakref.ref(model[1].weight)
    with StandIn() as card:
        scorer = scored(model, card)
    assert scorer.fast_paths() == {FUSED, COMPILED}
    assert not scorer.dropped
    del model, scorer
    gc.collect()
    assert weight() is None


def test_a_users_model_that_cannot_be_traced_is_not_compiled(without_kernels):
    class Untraceable(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1))

    with StandIn() as card:
        scorer = scored(Untraceable(48, 5), card)
    assert not scorer.fast_paths()
    assert card.compiled_calls == 0


@pytest.mark.parametrize(("faster", "calls"), [(True, 3), (False, 0)])
def test_a_compiled_twin_serves_the_full_batches_if_it_wins_its_timing(monkeypatch, without_kernels, faster, calls):
    monkeypatch.setattr(fast_paths, "is_faster", lambda work, rival, device: faster)
    with StandIn() as card:
        scorer = scored(linear_model(), card, compile=None)
        card.compiled_calls = 0
        scorer.logits(IMAGES)
    assert card.compiled_calls == calls
    assert (COMPILED in scorer.fast_paths()) == faster
    assert not scorer.dropped


def test_a_compiled_twin_that_is_wrong_is_dropped_aloud(monkeypatch, caplog):
    def off_by_one(graph, example_inputs):
        return lambda *inputs: [output + 1 for output in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=off_by_one))
    with StandIn() as card:
        scorer = scored(linear_model(), card)
    assert COMPILED not in scorer.fast_paths()
    assert "logits differ" in scorer.dropped[COMPILED]
    assert "without torch.compile" in caplog.text


def test_nothing_is_compiled_for_batches_that_would_not_use_it(without_kernels):
    with StandIn() as card:
        scored(linear_model(), card, batch_size=32)
        techniques = Techniques(reuse=True, compile=True, batch_size=4)
        scorer = ViewScorer(lively("test_resnet").to(card.device), techniques=techniques)
        defence = DoubleMasking(covering_set((32, 32), (5, 5), 2).boxes)
        defence.certify(scorer, torch.randn(2, 3, 32, 32), np.zeros(2, int), exhaustive=True)
    assert REUSE in scorer.fast_paths()
    assert card.compiled_calls == 0


def test_cell_after_cell_is_compiled_and_then_freed(without_kernels):
    """A ViT keeps its class when it is optimised, so all ViTs share one limited entry in the compiler's cache."""
    weights = []
    shape = {"img_size": 4, "patch_size": 2, "embed_dim": 4, "depth": 1, "num_heads": 1}
    with StandIn() as card, torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for classes in (2, 3):
            model = lively("vit_tiny_patch16_224", **shape, num_classes=classes)
            assert scored(model, card).fast_paths() == {FUSED, CLASS_TOKEN, COMPILED}
            weights.append(weakref.ref(model.head.weight))
    del model
    gc.collect()
    assert not [weight for weight in weights if weight() is not None]


def test_a_batch_that_has_to_shrink_is_compiled_again(without_kernels):
    with StandIn() as card:
        images = IMAGES.repeat(30, 1, 1, 1)
        scorer = scored(linear_model(), card, images, batch_size=256)
        images = images.to(card.device)
        card.compiled_calls = 0
        card.capacity = card.used + 100_000
        logits = scorer.logits(images)
        card.capacity *= 100
        torch.testing.assert_close(logits, scorer.model(images))
    assert scorer.batch_size < 256
    assert card.compiled_calls
    assert not scorer.dropped
