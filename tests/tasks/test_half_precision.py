"""float16 overflows on the stand-in card. A CPU's own half precision is bfloat16, which has float32's range."""

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator.plan.loaded_cells import load_untrained
from tasks.core.devices import half_precision
from tasks.core.errors import InputError
from tasks.defences.mask_sets import covering_set
from tasks.evaluations.loaded_model import Chunk
from tasks.models.anatomy import recorded_attention
from tasks.scoring.scorer import ViewScorer
from tasks.training.search import greedy_pair, search
from tests.helpers import VIT_ARGS, lively, plan_of
from tests.standin import StandIn

MASKS = covering_set((16, 16), (3, 3), 3)


def picks(scorer, images):
    return search(scorer, images, np.arange(len(images)) % 10, MASKS.boxes, lambda losses: greedy_pair(losses, MASKS))


def test_views_that_overflow_in_a_search_are_scored_again():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(768, 64), nn.Linear(64, 10)), torch.randn(12, 3, 16, 16)
    model[1].weight.data *= 1e3
    model[2].weight.data /= 1e3
    images[:8] *= 1e3
    expected = picks(ViewScorer(model), images)
    with StandIn() as card:
        scorer = ViewScorer(model.to(card.device), mixed=True, guard=False)
        assert np.array_equal(picks(scorer, images)[:8], expected[:8])
        assert expected[:8].any()
    assert scorer.rescored == 8 * 17


def test_a_search_refuses_nan_logits():
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 10))
    model[1].bias.data[3] = torch.nan
    with pytest.raises(InputError, match="NaN or infinite logits in a search"):
        picks(ViewScorer(model), torch.randn(2, 3, 16, 16))


def test_attention_scores_are_multiplied_in_float32():
    model, images = lively("vit_tiny_patch16_224", img_size=32, **VIT_ARGS), torch.randn(2, 3, 32, 32)
    model.blocks[0].attn.qkv.bias.data[:32] = 100  # 8 x 100 x 100 is over float16's limit until it is scaled
    with StandIn() as card, torch.no_grad(), recorded_attention(model) as maps, half_precision(card.device):
        model.to(card.device)(images.to(card.device))
        assert maps[0].isfinite().all()
        assert (maps[0].sum(dim=(2, 3)) > 0).all()


@pytest.mark.parametrize(
    "evaluation",
    [{"kind": "segment"}, {"kind": "attention"}, {"kind": "feature_drop", "drop": 0.5, "site": 2}],
    ids=lambda evaluation: evaluation["kind"],
)
def test_studies_that_overflow_run_again_in_float32(here, evaluation):
    (cell,) = plan_of(strategies=None, evaluations=[evaluation | {"precision": ["fp32", "mixed"]}]).cells
    with StandIn() as card:
        loaded = load_untrained(cell, card.device)
        loaded.model.patch_embed.proj.weight.mul_(1e6)
        chunk = Chunk(loaded, loaded.images.decode(np.arange(6)))
        exact, mixed = (step.evaluation.run(chunk, {}) for step in cell.evaluations)
    for name, values in (exact.rows | exact.sums | exact.examples).items():
        np.testing.assert_array_equal((mixed.rows | mixed.sums | mixed.examples)[name], values)
