"""Brute-force tests of every defence against every placement of patches, on a model that the patches control."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.core.boxes import covers_patch, remaining_units
from tasks.core.errors import InputError
from tasks.core.sizes import PIXELS, MaskUnit
from tasks.defences.built_in import DoubleMaskingDefence
from tasks.defences.certifier import ALERT
from tasks.defences.detection import Detector
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import bounding_shapes, boxes_for_any_shape, covering_set
from tasks.defences.smoothing import Smoothing
from tasks.defences.view_lists import Bands, MaskUnions
from tasks.scoring.scorer import ViewScorer
from tests.defences import ERRATIC, STUBBORN, Puppet, on_known_views

SIZE = (8, 8)
RULES = {
    "majority": DoubleMasking,
    "challenger": lambda boxes, patches: DoubleMasking(boxes, patches, challenger=True),
    "minority_reports": lambda boxes, patches: Detector(boxes, "minority_reports", 0.7, patches),
    "hicert": lambda boxes, patches: Detector(boxes, "hicert", 0.7, patches),
}


def rectangles(size, area):
    """List the widest rectangle of each height that has at most `area` pixels."""
    return [(h, min(area // h, size[1])) for h in range(1, min(size[0], area) + 1)]


def places(shapes):
    """List every position of each patch shape in the test image, as slices."""
    return [
        np.s_[y : y + h, x : x + w] for h, w in shapes for y in range(SIZE[0] - h + 1) for x in range(SIZE[1] - w + 1)
    ]


THREATS = {  # the masks, the patches, and every placement of them
    "one patch": (covering_set(SIZE, (3, 3), 3).boxes, 1, [[place] for place in places([(3, 3)])]),
    "two patches": (covering_set(SIZE, (1, 5), 2).boxes, 2, list(itertools.combinations(places([(1, 5)]), 2))),
    "any shape": (boxes_for_any_shape(SIZE, 4, 2), 1, [[place] for place in places(rectangles(SIZE, 4))]),
    "tokens": (covering_set(SIZE, (3, 2), 2, MaskUnit((2, 1))).boxes, 1, [[place] for place in places([(3, 2)])]),
    "windows": (covering_set(SIZE, (3, 3), 6, MaskUnit((8, 1))).boxes, 1, [[place] for place in places([(3, 3)])]),
}


def falls(defence, scorer, image, placements, values):
    """Tell whether any placement of patches, filled with any of the values, gets a wrong label past the defence."""
    attacked = image.repeat(len(placements), len(values), 1, 1, 1)
    for copies, placement in zip(attacked, placements, strict=True):
        for area in placement:
            copies[(..., *area)] = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1, 1)
    return not set(defence.predict(scorer, attacked.flatten(0, 1))) <= {0, ALERT}


def certified_images(defence, scorer, count=40):
    """Return those of `count` constant images that the defence certifies as class 0."""
    images = torch.arange(1.0, count + 1).view(-1, 1, 1, 1).expand(-1, 1, *SIZE)
    return images[[verdict.certified for verdict in defence.certify(scorer, images, np.zeros(count, int))]]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("threat", THREATS)
def test_no_placement_beats_a_certified_image(rule, threat):
    boxes, patches, placements = THREATS[threat]
    defence = RULES[rule](boxes, patches)
    scorer = ViewScorer(Puppet(SIZE, rarity=max(defence.most_views // 2, 5)))
    certified = certified_images(defence, scorer)
    assert 0 < len(certified) < 40
    for image in certified[: 1 if len(placements) > 100 else 4]:
        assert not falls(defence, scorer, image, placements, (STUBBORN[0], *ERRATIC))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("threat", THREATS)
def test_that_check_fails_with_masks_that_are_a_pixel_too_small(rule, threat):
    boxes, patches, placements = THREATS[threat]
    scorer = ViewScorer(Puppet(SIZE, rarity=10**9))
    for less in np.diag([1, 1, -1, -1])[1::2] if threat == "windows" else np.diag([1, 1, -1, -1])[::3]:
        smaller = boxes + less if threat == "any shape" else boxes + less * (np.arange(len(boxes)) == 1)[:, None]
        defence = RULES[rule](smaller, patches)
        assert falls(defence, scorer, certified_images(defence, scorer, 1)[0], placements, STUBBORN[:1])


@pytest.mark.parametrize("stride", [1, 2])
def test_smoothing_holds_and_fails_for_a_patch_that_is_a_pixel_too_narrow(stride):
    scorer, placements = ViewScorer(Puppet(SIZE, rarity=3)), [[place] for place in places([(8, 2)])]
    for width, sound in ((2, True), (1, False)):
        defence = Smoothing(SIZE, width, stride, stride)
        certified = certified_images(defence, scorer)
        assert len(certified)
        assert sound != any(falls(defence, scorer, i, placements, STUBBORN) for i in certified)


@settings(max_examples=150)
@given(st.integers(4, 20), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(0))
def test_smoothing_certifies_exactly_when_no_position_and_rival_wins(width, patch, band, stride, label, seed):
    rng, defence = np.random.default_rng(seed), Smoothing((1, width), patch, band, stride)
    top = np.where(rng.random(width + 1) < rng.random() / 2, rng.integers(4, size=width + 1), label)
    visible = remaining_units(defence.views.boxes_of(defence.first_views), (1, width), PIXELS)[0]
    winners = {
        np.bincount(np.where(visible[:, left : left + patch].any(axis=1), rival, top[defence.first_views])).argmax()
        for left in range(width - patch + 1)
        for rival in range(4)
    }
    found, _ = on_known_views(defence, top, label)
    assert found.certified == (winners == {label})
    assert found.certified >= found.certified_by_margin


def test_a_band_wraps_round_the_edge():
    kept = remaining_units(Bands((1, 6), 3).boxes_of(np.array([1, 4, 6])), (1, 6), PIXELS)[0]
    assert kept.astype(int).tolist() == [[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 0, 1]]


sides = st.tuples(st.integers(1, 5), st.integers(1, 5))


@settings(max_examples=150)
@given(sides, st.tuples(st.integers(1, 9), st.integers(1, 9)), st.integers(1, 7), st.data())
def test_masks_of_whole_units_cover_every_patch_and_every_shape(unit, grid, count, data):
    image = unit[0] * grid[0], unit[1] * grid[1]
    patch = tuple(data.draw(st.integers(1, side)) for side in image)
    sets = [(covering_set(image, patch, count, MaskUnit(unit)).boxes, [patch])]
    sets += [(boxes_for_any_shape(image, math.prod(patch), count, MaskUnit(unit)), rectangles(image, math.prod(patch)))]
    for boxes, shapes in sets:
        assert not (boxes % (unit * 2)).any()
        assert (boxes[:, 2:] <= image).all()
        assert all(covers_patch(boxes, image, shape).any(axis=0).all() for shape in shapes)


def test_the_stated_sets_at_224_px():
    image = (224, 224)
    tokens = covering_set(image, (32, 32), 3, MaskUnit((16, 16)))
    assert (tokens.mask, tokens.tops) == ((96, 96), (0, 64, 128))
    assert covering_set(image, (32, 32), 6, MaskUnit((224, 32))).pairs == 21
    assert DoubleMaskingDefence(masks=5, patches=2).build("2%", image, PIXELS).most_views == 15_275
    boxes = DoubleMaskingDefence(shape="any").build("1%", image, PIXELS).views.boxes
    assert len(boxes) <= 168
    assert len(bounding_shapes(image, 501, 6)) <= 6
    assert all(covers_patch(boxes, image, shape).any(axis=0).all() for shape in rectangles(image, 501))


@given(st.integers(1, 9), st.integers(1, 5))
def test_each_set_of_masks_has_one_number_whatever_the_most(masks, most):
    views, more = (MaskUnions(np.zeros((masks, 4), int), limit) for limit in (most, most + 1))
    sets = [frozenset(row) for row in views.members[1:].tolist()]
    assert len(set(sets)) == views.count - 1
    assert sets == [frozenset(row) for row in more.members[1 : views.count].tolist()]
    assert views.numbers(views.members[1:, ::-1]).tolist() == list(range(1, views.count))


@pytest.mark.parametrize("settings", [{"masks": 8, "patches": 2}, {"masks": 32, "shape": "any"}, {"patches": 4}])
def test_too_many_views_are_refused_before_any_is_listed(settings, monkeypatch):
    monkeypatch.delattr(MaskUnions, "sets")
    with pytest.raises(InputError, match="over the limit of 600,000"):
        DoubleMaskingDefence(**settings).build("1%", (224, 224), PIXELS)


def test_masks_must_leave_a_window():
    unit = MaskUnit((224, 32), one_must_remain=True)
    assert DoubleMaskingDefence(masks=3).build("32px", (224, 224), unit).most_views == 6
    for too_few in ({"masks": 2}, {"masks": 6, "patches": 2}):
        with pytest.raises(InputError, match="can hide the whole image"):
            DoubleMaskingDefence(**too_few).build("32px", (224, 224), unit)
