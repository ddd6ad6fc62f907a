"""Tests of the cascade and of certified positions, against literal loops and against every placement of a patch."""

import itertools
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import masksweep
from benchmarks import literal
from tasks.core.boxes import covers_patch, lies_inside
from tasks.core.errors import InputError
from tasks.core.sizes import MaskUnit
from tasks.defences.answers import SharedAnswers
from tasks.defences.cascade import Cascade, coarser_level
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import REUSE, ViewScorer
from tests.defences import ERRATIC, STUBBORN, Puppet, on_known_views
from tests.helpers import VIT_ARGS, lively


def grid_of(image, patch, side, *unit):
    masks = covering_set(image, patch, side, *unit)
    return masks.boxes.reshape(*masks.shape, 4)


def literal_table(logits, grid, threshold, unions):
    """Return the table P of the cascade, by one literal walk through the levels for each pair of masks."""
    cached = cache(lambda boxes: logits(sorted(boxes)))
    table = np.zeros((len(unions), len(unions)), int)
    label_of = cache(lambda masks: literal.cascade_label(lambda b: cached(frozenset(b)), grid, masks, threshold))
    for i, j in itertools.combinations_with_replacement(range(len(unions)), 2):
        table[i, j] = table[j, i] = label_of(frozenset([*unions[i], *unions[j]]))
    return table


def literal_challenger(table):
    surviving, candidate = list(range(len(table))), 0
    while rivals := [mask for mask in surviving if table[mask, mask] != table[candidate, candidate]]:
        wins = table[candidate, rivals[0]] == table[rivals[0], rivals[0]]
        surviving.remove(candidate if wins else rivals[0])
        candidate = rivals[0] if wins else candidate
    return table[candidate, candidate]


def assert_follows_table(found, table, label, challenger):
    assert found.certified == (table == label).all()
    assert found.defended == (literal_challenger(table) if challenger else literal.defended(table))
    assert found.certified or table[found.failing_pair] != label
    assert (found.one_mask == table.diagonal()).all()
    assert ((found.table == table) | (found.table == -1)).all()


def random_logits(seed, wrong, unsure, captured):
    """Return a function from hidden boxes to logits that are random, but fixed for each set of boxes."""

    def logits(boxes):
        boxes = sorted({tuple(map(int, box)) for box in boxes})
        rng = np.random.default_rng([seed, *itertools.chain(*boxes)])
        label = rng.integers(3) if rng.random() < wrong else 0
        if any(top <= captured < bottom and left <= captured < right for top, left, bottom, right in boxes):
            label = 1
        return torch.eye(3)[label] * (0.5 if rng.random() < unsure else 6)

    return logits


def check_random_table(side, seed, wrong, unsure, captured):
    image, patch = (2 * side + 2, 2 * side + 2), (3, 3)
    grid = grid_of(image, patch, side)
    assert grid.shape[:2] == (side, side)
    boxes = grid.reshape(-1, 4)
    logits = random_logits(seed, wrong, unsure, captured)
    covers = covers_patch(boxes, image, patch)
    views = Cascade(grid, 0.9).views
    scores = torch.stack([logits(view) for view in views.boxes_of(np.arange(views.count))]).softmax(dim=1)
    confidence, top = (values.numpy() for values in scores.max(dim=1))
    cascaded = literal_table(logits, grid, 0.9, np.arange(len(boxes))[:, None])
    plain = top[DoubleMasking(boxes).pair_views]
    for challenger, exhaustive in itertools.product((False, True), repeat=2):
        defences = Cascade(grid, 0.9, 1, challenger, covers), DoubleMasking(boxes, 1, challenger, covers)
        for defence, table in zip(defences, (cascaded, plain), strict=True):
            known = {"top": top[: defence.views.count], "confidence": confidence[: defence.views.count]}
            found, asked = on_known_views(defence, label=0, exhaustive=exhaustive, **known)
            assert_follows_table(found, table, 0, challenger)
            assert not exhaustive or (found.table == table).all()
            assert found.passes == len(asked) - 1
            assert on_known_views(defence, **known)[0] == found.defended
            if challenger == exhaustive:
                safe = literal.safe_positions(table, 0, boxes, image, patch)
                assert (found.position_map == safe).all()
                assert found.certified_positions == safe.mean()
                assert not found.certified or found.certified_positions == 1


@settings(max_examples=20)
@given(
    side=st.sampled_from([5, 6]),
    seed=st.integers(0, 2**31),
    wrong=st.sampled_from([0, 0.002, 0.03, 0.5]),
    unsure=st.sampled_from([0.1, 0.6, 1]),
    captured=st.sampled_from([-1, -1, 0, 5]),
)
def test_the_cascade_and_the_positions_follow_the_literal_loops_on_random_tables(side, seed, wrong, unsure, captured):
    check_random_table(side, seed, wrong, unsure, captured)


@pytest.mark.parametrize(("side", "wrong", "captured"), [(9, 0, -1), (9, 0.002, -1), (9, 0.03, 5), (12, 0.001, -1)])
def test_they_follow_them_with_three_levels(side, wrong, captured):
    check_random_table(side, 0, wrong, 0.6, captured)


def small_cnn(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 6, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 3)).eval()


def sharpened(model, head, images, by):
    """Centre and scale a random model's logits, so that its labels and confidences vary with the masks."""
    with torch.no_grad():
        logits = model(images)
        head.bias -= logits.mean(dim=0)
        for tensor in (head.weight, head.bias):
            tensor *= by / logits.std(dim=0).mean()
    return model


@pytest.mark.parametrize(
    ("side", "patches"), [(5, 1), (6, 1), (9, 1), (12, 1), pytest.param(5, 2, marks=pytest.mark.heavy)]
)
def test_a_cnn_with_reused_activations_follows_the_literal_loop(side, patches):
    size = 2 * side + 2
    torch.manual_seed(side)
    images = torch.randn(40, 3, 1, 1) * 2 + torch.randn(40, 3, size, size)
    model = small_cnn(side)
    sharpened(model, model[-1], images, 3)
    images = images[: 6 if side < 9 and patches == 1 else 1]
    labels = model(images).argmax(dim=1).numpy()
    grid = grid_of((size, size), (3, 3), side)
    scorer = ViewScorer(model, techniques=Techniques(reuse=True))
    cascade = Cascade(grid, 0.8, patches)
    found = cascade.certify(scorer, images, labels)
    assert REUSE in scorer.fast_paths()
    assert cascade.predict(scorer, images).tolist() == [certificate.defended for certificate in found]
    for image, label, certificate in zip(images, labels, found, strict=True):
        table = literal_table(
            lambda boxes, x=image[None]: literal.forward(model, x, boxes)[0], grid, 0.8, cascade.unions
        )
        assert_follows_table(certificate, table, label, challenger=False)


@pytest.mark.parametrize("inference", ["majority", "challenger"])
def test_the_api_with_dropped_tokens_follows_the_literal_loop(inference):
    model = lively("vit_tiny_patch16_224", img_size=28, num_classes=3, **VIT_ARGS | {"patch_size": 4, "depth": 1})
    images = torch.randn(40, 3, 1, 1) * 2 + torch.randn(40, 3, 28, 28)
    sharpened(model, model.head, images, 3)
    images = images[:5]
    labels = model(images).argmax(dim=1).numpy()
    grid = grid_of((28, 28), (3, 3), 6, MaskUnit((4, 4)))
    keywords = {"patch": "3px", "fill": "drop", "cascade": 0.8, "positions": True, "inference": inference}
    rows = masksweep.certify(model, images, labels, **keywords)
    for image, row in zip(images, rows.itertuples(), strict=True):
        with torch.no_grad():
            table = literal_table(partial(literal.dropped, model, image), grid, 0.8, np.arange(36)[:, None])
        rule = literal_challenger if inference == "challenger" else literal.defended
        assert (row.defended, row.certified) == (rule(table), (table == row.label).all())
        safe = literal.safe_positions(table, row.label, grid.reshape(-1, 4), (28, 28), (3, 3))
        assert row.certified_positions == safe.mean()
    assert 45 < rows["passes"].max() < 666


@given(st.integers(20, 240), st.integers(20, 240), st.integers(1, 14), st.integers(1, 14), st.integers(5, 20))
def test_every_mask_lies_inside_its_groups_box(height, width, patch_height, patch_width, side):
    grid = grid_of((height, width), (patch_height, patch_width), side)
    bounds, groups = coarser_level(grid)
    boxes = np.vstack([grid.reshape(-1, 4), bounds.reshape(-1, 4)])
    assert lies_inside(boxes)[np.arange(len(groups)), len(groups) + groups].all()


def test_the_levels_at_224_px():
    for side, counts in ((5, [25, 9]), (6, [36, 9]), (9, [81, 25, 9]), (12, [144, 36, 9])):
        assert [level.singles for level in Cascade(grid_of((224, 224), (32, 32), side), 0.9).views.levels] == counts
    coarse = Cascade(grid_of((224, 224), (32, 32), 6), 0.9).views.levels[1].boxes
    assert (coarse != covering_set((224, 224), (32, 32), 3).boxes).any(), "the 3x3 set would be unsound here"
    with pytest.raises(InputError, match="only 6x4 fit"):
        Cascade(grid_of((224, 224), (32, 32), 6)[:, :4], 0.9)


def test_a_sure_model_needs_only_the_coarsest_views():
    model = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 2))
    model[1].bias.data[0] = 100
    for masks in (6, 12):
        rows = masksweep.certify(model, torch.rand(2, 1, 32, 32), [0, 1], patch="9px", masks=masks, cascade=0.95)
        assert rows[["certified", "passes"]].values.tolist() == [[True, 45], [False, 9]]


def test_thresholds_share_their_views_and_leave_plain_double_masking_alone():
    images = torch.randn(40, 3, 1, 1) * 2 + torch.randn(40, 3, 14, 14)
    model = small_cnn(0)
    sharpened(model, model[-1], images, 3)
    labels, grid = model(images).argmax(dim=1).numpy(), grid_of((14, 14), (3, 3), 6)
    defences = [*(Cascade(grid, threshold) for threshold in (0.4, 0.9, 0.7)), DoubleMasking(grid.reshape(-1, 4))]
    scorer, shared = ViewScorer(model), SharedAnswers(len(images))

    def summary(defence, shared):
        found = defence.certify(scorer, images, labels, exhaustive=True, shared=shared)
        return [(one.defended, one.certified, one.passes, one.table.tolist()) for one in found]

    together = [summary(defence, shared) for defence in defences]
    assert scorer.passes == len(images) * (1 + 45 + 666)
    assert together == [summary(defence, None) for defence in defences]
    assert [table for *_, table in together[0]] != [table for *_, table in together[-1]]


SIZE = (8, 8)


def patched(image, placements, values):
    attacked = image.repeat(len(placements), len(values), 1, 1, 1)
    for copies, placement in zip(attacked, placements, strict=True):
        for area in placement:
            copies[(..., *area)] = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1, 1)
    return attacked.flatten(0, 1)


def places(patch):
    corners = np.ndindex(SIZE[0] - patch[0] + 1, SIZE[1] - patch[1] + 1)
    return [np.s_[y : y + patch[0], x : x + patch[1]] for y, x in corners]


def constant_images(count):
    return torch.arange(1.0, count + 1).view(-1, 1, 1, 1).expand(-1, 1, *SIZE)


@pytest.mark.parametrize("challenger", [False, True])
@pytest.mark.parametrize(("patch", "patches"), [((3, 3), 1), ((4, 2), 1), ((4, 4), 2)])
def test_no_placement_beats_a_cascades_certificate(patch, patches, challenger):
    cascade = Cascade(grid_of(SIZE, patch, 7), 0.9, patches, challenger)
    scorer = ViewScorer(Puppet(SIZE, rarity=40 * patches**2))
    images = constant_images(30)
    found = cascade.certify(scorer, images, np.zeros(30, int))
    certified = sorted((row for row in range(30) if found[row].certified), key=lambda row: -found[row].passes)
    assert 0 < len(certified) < 30
    assert found[certified[0]].passes > cascade.views.levels[1].count, "the test needs fine views too"
    placements = list(itertools.combinations(places(patch), patches))[:: 1 if patches == 1 else 23]
    for row in certified[: 3 if patches == 1 else 1]:
        assert not cascade.predict(scorer, patched(images[row], placements, (STUBBORN[0], *ERRATIC))).any()


def test_that_check_fails_if_a_coarse_box_misses_a_pixel_of_its_masks():
    cascade = Cascade(grid_of(SIZE, (3, 3), 6), 0.9)
    cascade.views.boxes[36 + 4, 2] -= 1
    scorer = ViewScorer(Puppet(SIZE, rarity=10**9))
    assert cascade.certify(scorer, constant_images(1), np.zeros(1, int))[0].certified
    assert cascade.predict(scorer, patched(constant_images(1)[0], [[area] for area in places((3, 3))], STUBBORN)).any()


@pytest.mark.parametrize("inference", ["majority", "challenger"])
@pytest.mark.parametrize(("masks", "cascade"), [(3, None), (6, 0.9)])
def test_no_patch_at_a_certified_position_changes_the_label(masks, cascade, inference):
    model = Puppet(SIZE, rarity=20)
    defended = masksweep.DefendedModel(model, "3px", masks, cascade=cascade, inference=inference, positions=True)
    images = constant_images(12)
    partly_safe = [
        (image, certificate.position_map.ravel())
        for image, certificate in zip(images, defended.certify(images, [0] * 12), strict=True)
        if 0 < certificate.certified_positions < 1
    ]
    assert partly_safe
    values = (*STUBBORN, *ERRATIC)
    fell_elsewhere = False
    for image, safe in partly_safe[:3]:
        fell = defended(patched(image, [[area] for area in places((3, 3))], values)).view(-1, len(values)).any(dim=1)
        assert not fell[safe].any()
        fell_elsewhere |= bool(fell.any())
    assert fell_elsewhere
