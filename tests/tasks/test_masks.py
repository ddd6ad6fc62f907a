"""Tests that mask sets match the published ones and cover every patch position."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.core.errors import InputError
from tasks.core.sizes import patch_side
from tasks.defences.mask_sets import covering_set, nested_sets
from tests.helpers import ROOT


def test_published_mask_sets(shared):
    cases = [json.loads(line) for line in (shared / "expected/mask_sets.jsonl").read_text().splitlines()]
    assert len(cases) == 21
    for case in cases:
        masks = covering_set(tuple(case["image"]), tuple(case["patch"]), case["masks_per_side"])
        assert {key: list(getattr(masks, key)) for key in ("mask", "stride", "tops", "lefts")}.items() <= case.items()


@settings(max_examples=300)
@given(st.data(), st.integers(1, 80), st.integers(1, 80), st.integers(1, 9))
def test_every_patch_position_is_covered(data, height, width, count):
    patch = data.draw(st.integers(1, height)), data.draw(st.integers(1, width))
    masks = covering_set((height, width), patch, count)
    covered = np.zeros((height - patch[0] + 1, width - patch[1] + 1), bool)
    for top, left, bottom, right in masks.boxes:
        assert 0 <= top < bottom <= height
        assert 0 <= left < right <= width
        covered[top : bottom - patch[0] + 1, left : right - patch[1] + 1] = True
    assert covered.all()
    assert max(masks.shape) <= count


def test_patch_sides():
    assert [patch_side(share, (224, 224)) for share in (0.02, 0.024, 0.03, 1)] == [32, 35, 39, 224]
    assert patch_side(0.49, (100, 100)) == 70


def test_children_tile_their_parent_at_39_px():
    coarse, fine, children = nested_sets((224, 224), (39, 39))
    assert children[5].tolist() == [16, 17, 22, 23]
    for parent, boxes in zip(coarse.boxes, fine.boxes[children], strict=True):
        assert [*boxes[:, :2].min(0), *boxes[:, 2:].max(0)] == parent.tolist()
    with pytest.raises(InputError, match="gives 3x3 and 5x5"):
        nested_sets((32, 32), (24, 24))


@pytest.mark.heavy
def test_the_science_imports_no_orchestration_and_its_core_no_pydantic():
    script = """
import importlib, pkgutil, sys, tasks, benchmarks.model
assert not [m for m in sys.modules if m.startswith("tasks.") and hasattr(sys.modules[m], "BaseModel")]
assert "tasks.core.settings" not in sys.modules
for module in pkgutil.walk_packages(tasks.__path__, "tasks."):
    importlib.import_module(module.name)
assert not {"ray", "mlflow", "orchestrator"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
