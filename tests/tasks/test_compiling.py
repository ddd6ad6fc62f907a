"""The real `torch.compile`, on the stand-in card."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.scoring import fast_paths
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import COMPILED, REUSE, ViewScorer
from tests.helpers import lively
from tests.standin import StandIn

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")]
IMAGES = torch.randn(11, 3, 4, 4, generator=torch.Generator().manual_seed(0))


class Small(nn.Module):
    """It cannot be traced by fx, so all its instances share one entry in the compiler's cache."""

    def __init__(self, classes=5, compiled_error=0.0):
        super().__init__()
        self.head, self.compiled_error = nn.Linear(48, classes), compiled_error

    def forward(self, x):
        logits = self.head(x.reshape(len(x), -1))
        return logits + self.compiled_error if self.compiled_error and torch.compiler.is_compiling() else logits


@pytest.fixture(autouse=True)
def small_counts_as_a_librarys_model(monkeypatch):
    """Like timm's ViT, which would take ten times as long to compile."""
    monkeypatch.setattr(fast_paths, "is_stock", lambda model: True)


def scored(model, card, images=IMAGES, **options):
    expected = model(images).detach()
    scorer = ViewScorer(model.to(card.device), techniques=Techniques(**{"compile": True, "batch_size": 4} | options))
    torch.testing.assert_close(scorer.logits(images).cpu(), expected)
    return scorer


@pytest.mark.parametrize("faster", [True, False])
def test_a_compiled_twin_serves_the_full_batches_if_it_wins_its_timing(monkeypatch, faster):
    monkeypatch.setattr(fast_paths, "is_faster", lambda work, rival, device: faster)
    with StandIn() as card:
        scorer, card.compiled_calls = scored(Small(), card, compile=None), 0
        scorer.logits(IMAGES)
    assert card.compiled_calls == 3 * faster and (COMPILED in scorer.fast_paths()) == faster and not scorer.dropped


def test_a_compiled_twin_that_is_wrong_is_dropped_aloud(caplog):
    with StandIn() as card:
        scorer = scored(Small(compiled_error=1.0), card)
    assert COMPILED not in scorer.fast_paths() and "without torch.compile" in caplog.text


def test_nothing_is_compiled_for_batches_that_would_not_use_it():
    with StandIn() as card:
        scored(Small(), card, batch_size=32)
        model, techniques = lively("test_resnet").to(card.device), Techniques(reuse=True, compile=True, batch_size=4)
        scorer = ViewScorer(model, techniques=techniques)
        DoubleMasking(covering_set((32, 32), (5, 5), 3).boxes).certify(
            scorer, torch.randn(2, 3, 32, 32), np.zeros(2, int), True
        )
    assert REUSE in scorer.fast_paths() and card.compiled_calls == 0


def test_cell_after_cell_is_compiled_and_then_freed():
    weights = []
    with StandIn() as card, torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for classes in (2, 3, 4):
            assert COMPILED in scored(model := Small(classes), card).fast_paths()
            weights.append(weakref.ref(model.head.weight))
    del model
    gc.collect()
    assert not [weight for weight in weights if weight() is not None]


def test_a_batch_that_has_to_shrink_is_compiled_again():
    with StandIn() as card:
        images = IMAGES.repeat(30, 1, 1, 1)
        scorer = scored(Small(), card, images, batch_size=256)
        images, card.compiled_calls = images.to(card.device), 0
        card.capacity = card.used + 100_000
        logits = scorer.logits(images)
        card.capacity *= 100
        torch.testing.assert_close(logits, scorer.model(images))
    assert scorer.batch_size < 256 and card.compiled_calls and not scorer.dropped
