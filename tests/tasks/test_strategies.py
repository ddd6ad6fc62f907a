"""Each strategy's choice of masks and its number of forward passes, against literal versions of the algorithms."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import literal
from tasks.core.boxes import remaining_units
from tasks.core.registry import STRATEGIES
from tasks.core.sizes import PIXELS, MaskUnit
from tasks.defences.mask_sets import covering_set, nested_sets
from tasks.scoring.scorer import ViewScorer
from tasks.training.base import Batch


def setting(images=3, size=32, patch=5, seed=0, memory=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(size * size, 4))
    rngs = [np.random.default_rng([seed, image]) for image in range(images)]
    memory = np.full((images, 4), -1) if memory is None else memory
    return model, Batch(
        torch.randn(images, 1, size, size), np.arange(images) % 4, (patch, patch), ViewScorer(model), rngs, memory
    )


def loss(model, batch, image, *boxes):
    return float(
        F.cross_entropy(literal.forward(model, batch.images[[image]], boxes), torch.tensor(batch.labels[[image]]))
    )


@pytest.mark.parametrize(
    ("name", "views"),
    {"greedy_3x3": 17, "greedy_6x6": 71, "grid_3x3": 45, "grid_6x6": 666, "greedy": 26, "recall": 6, "rand": 0}.items(),
)
def test_views_counted_at_the_model(name, views):
    strategy, counts = STRATEGIES.find(name)(), []
    assert strategy.views_searched((224, 224), (39, 39), PIXELS) == views
    for size, patch in ((224, 39), (224, 32), (32, 5)):
        model, batch = setting(1, size, patch)
        model.register_forward_pre_hook(lambda _, inputs: counts.__setitem__(-1, counts[-1] + len(inputs[0])))
        counts.append(0)
        batch.scorer.prepare(batch.images)
        counts[-1] = 0  # the checks before any search
        strategy.checked_choice(batch)
        counts[-1] -= batch.scorer.audit.views_checked
    if name in ("greedy", "recall"):  # these may ask for a view that is already scored
        assert all(views - 2 <= count <= views for count in counts)
    else:
        assert set(counts) == {views}
    assert name != "greedy" or counts[0] <= 25, "at 39 px the fine mask lies inside its parent, so one view is known"


@pytest.mark.parametrize("side", [3, 6])
def test_pair_searches_match_literal_loops(side):
    model, batch = setting()
    boxes = batch.mask_set(side).boxes.tolist()
    greedy, grid = (
        STRATEGIES.find(f"{name}_{side}x{side}")().choose(batch)[:, 0].tolist() for name in ("greedy", "grid")
    )
    for image in range(3):
        first = max(boxes, key=lambda box: loss(model, batch, image, box))
        assert greedy[image] == [first, max(boxes, key=lambda box: loss(model, batch, image, first, box))]
        assert grid[image] == list(
            max(itertools.combinations_with_replacement(boxes, 2), key=lambda p: loss(model, batch, image, *p))
        )


@pytest.mark.parametrize(("size", "patch"), [(32, 5), (224, 35)])
def test_greedy_matches_the_literal_algorithm(size, patch):
    model, batch = setting(6, size, patch)
    coarse, fine, children = nested_sets(batch.size, batch.patch)
    for image, ours in enumerate(STRATEGIES.find("greedy")().choose(batch)):

        def worst(masks, candidates, *under, image=image):
            return max(candidates, key=lambda index: loss(model, batch, image, masks.boxes[index], *under))

        c1 = worst(coarse, range(9))
        f1 = worst(fine, children[c1])
        c2 = worst(coarse, range(9), fine.boxes[f1])
        f2 = worst(fine, children[c2], fine.boxes[f1])
        assert (ours == [coarse.boxes[[c1, c2]], fine.boxes[[f1, f2]]]).all()


def test_ties_go_to_the_lowest_index():
    model, batch = setting()
    model[1].weight.data.zero_()
    for name in ("greedy", "greedy_6x6", "grid_3x3"):
        assert not STRATEGIES.find(name)().choose(batch)[..., :2].any()


def test_random_masks_differ_by_image_and_come_from_the_sets():
    _, batch = setting(400)
    chosen = STRATEGIES.find("rand")().choose(batch)
    for view, side in enumerate((3, 6)):
        assert set(map(tuple, chosen[:, view].reshape(-1, 4))) == set(map(tuple, batch.mask_set(side).boxes))


def test_cutout_holes_are_128_px_and_clipped():
    _, batch = setting(200, 224, 39)
    boxes = STRATEGIES.find("cutout")().choose(batch)
    sides = boxes[..., 2:] - boxes[..., :2]
    assert boxes.shape == (200, 1, 2, 4)
    assert (boxes.min(), boxes.max(), sides.max()) == (0, 224, 128)
    assert 64 <= sides.min() < 70


def test_recall_keeps_one_mask_and_never_gets_easier():
    memory, masks, losses = np.full((5, 4), -1), covering_set((32, 32), (5, 5), 6), []
    for epoch in range(12):
        model, batch = setting(5, seed=epoch, memory=memory)
        before = memory.copy()
        chosen = STRATEGIES.find("recall")().choose(batch)
        assert (chosen[:, 1] == masks.boxes[memory[:, 2:]]).all()
        assert epoch == 0 or (before == memory).reshape(5, 2, 2).any(axis=2).all()
        losses.append([loss(model, batch, image, *chosen[image, 1]) for image in range(5)])
    assert (np.diff(losses, axis=0) >= -1e-6).all()
    assert np.sum(losses[-1]) > np.sum(losses[0])


def test_cutouts_holes_and_size():
    _, batch = setting(images=200)
    for size, side in (("25%", 8), ("5px", 5), (None, 18)):
        boxes = STRATEGIES.find("cutout")(holes=3, size=size).checked_choice(batch)
        assert boxes.shape[2] == 3
        assert (boxes[..., 2:] - boxes[..., :2]).max() == side


def test_band_keeps_one_band_from_any_start():
    _, batch = setting(images=400)
    boxes = STRATEGIES.find("band")(band=5).checked_choice(batch)
    kept = remaining_units(boxes[:, 0], (32, 32), MaskUnit((32, 1)))[0]
    assert set(map(bytes, kept)) == {bytes(np.roll(np.arange(32) < 5, start)) for start in range(32)}
