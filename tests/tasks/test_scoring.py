"""The view scorer gives the plain model's logits, whichever optimisations it uses."""

import threading
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks import literal
from tasks.core.boxes import NO_MASK
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.scoring import reuse
from tasks.scoring.class_token import PrefixOnlyBlock
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.locality import Locality
from tasks.scoring.scorer import REUSE, ViewScorer
from tasks.scoring.twins import fuse
from tests.helpers import VIT_ARGS, lively

SHALLOW = {"layers": (1, 1, 1, 1), "channels": (8, 16, 16, 32)}
FAMILIES = {
    "resnet18": SHALLOW | {"layers": (2, 1, 1, 1)},  # the second block has an identity shortcut
    "resnet50d": SHALLOW,
    "resnet50": SHALLOW | {"output_stride": 8},
    "resnext50_32x4d": {"layers": (1, 1, 1, 1), "cardinality": 4, "base_width": 32, "channels": (8, 16, 16, 32)},
    "seresnet18": SHALLOW,
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)},
    "resnetv2_50x1_bit": {"channels": (128,) * 4},
    "regnety_002": {},
    "mobilenetv2_035": {},
}
# Where depth is not an argument: how many blocks of each stage to keep. The later blocks only repeat those.
SHORTENED = {
    "resnetv2_50x1_bit": {"stages.0.blocks": 2, "stages.1.blocks": 1, "stages.2.blocks": 1, "stages.3.blocks": 1},
    "regnety_002": {"s3": 2, "s4": 1},
    "mobilenetv2_035": {"blocks.1": 2, "blocks.2": 1, "blocks.3": 1, "blocks.4": 1, "blocks.5": 2},
}


@cache
def family(name):
    """Return a small model with every kind of block that this architecture has."""
    model = lively(name, **FAMILIES[name])
    for path, blocks in SHORTENED.get(name, {}).items():
        stage = model.get_submodule(path)
        for block, _ in list(stage.named_children())[blocks:]:
            delattr(stage, block)
    return model


def assert_plain(model, images, boxes, scorer, requests, fill=0.0):
    """Check the scorer's logits for each array of mask pairs, in turn, against the plain model's."""
    table = np.vstack([boxes, np.zeros(4, int)])
    for group in scorer.groups(images, boxes):
        found = []
        views = []
        for pairs in requests:
            image = np.arange(len(pairs)) % len(group)
            found.append(group.score(image, *pairs.T))
            for index, pair in zip(image, pairs, strict=True):
                views.append(literal.forward(nn.Identity(), images[group.members][[index]], table[pair], fill))
        expected = literal.forward(model, torch.cat(views), []).split([len(pairs) for pairs in requests])
        for ours, plain in zip(found, expected, strict=True):
            torch.testing.assert_close(ours, plain, rtol=0, atol=3e-5 * float(ours.abs().max()))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6), height=st.integers(33, 90), width=st.integers(33, 90))
def test_reuse_equals_the_plain_model(name, seed, height, width):
    rng, model = np.random.default_rng(seed), family(name)
    corners = np.sort(rng.integers(0, [[height + 1], [width + 1]], size=(6, 2, 2)), axis=2)
    boxes, images = corners.transpose(0, 2, 1).reshape(6, 4), torch.randn(2, 3, height, width)
    scorer = ViewScorer(model, 0.3, techniques=Techniques(reuse=True, batch_size=2))
    singles = np.repeat(rng.permutation(6)[:5].repeat(2)[:, None], 2, axis=1)
    requests = [rng.integers(NO_MASK, 6, size=(4, 2)), singles, rng.integers(NO_MASK, 6, size=(14, 2)), singles]
    assert_plain(model, images, boxes, scorer, requests, fill=0.3)
    assert REUSE in scorer.fast_paths(), "it fell back to the plain model"


@pytest.mark.parametrize(("name", "share"), [("resnet18", 0.36), ("resnet50", 0.40), ("convnext_tiny", 0.76)])
def test_the_share_of_work_left_at_6x6(name, share):
    image = torch.zeros(1, 3, 224, 224)
    with torch.inference_mode():
        reuser = reuse.Reuser(fuse(lively(name), torch.zeros(1, 3, 32, 32)), image)
    assert reuser.work_share(covering_set((224, 224), (39, 39), 6).boxes) == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize(
    ("name", "last"), [("seresnet18", "layer1_0_downsample_0"), ("resnetv2_50x1_bit", "stem_conv")]
)
def test_reuse_stops_at_the_first_layer_that_is_not_local(name, last):
    image = torch.zeros(1, 3, 64, 64)
    with torch.inference_mode():
        local_nodes = list(Locality(fuse(family(name), image), image).maps)
    assert local_nodes[-1].name == last


def test_a_wrong_fast_path_is_found_and_dropped(monkeypatch):
    monkeypatch.setattr(reuse._Pass, "_taps", lambda *args, real=reuse._Pass._taps: real(*args)[:, ::-1].copy())
    model, boxes = family("resnet18"), covering_set((64, 64), (10, 10), 3).boxes
    scorer = ViewScorer(model, techniques=Techniques(reuse=True))
    assert_plain(model, torch.randn(2, 3, 64, 64), boxes, scorer, [np.array([[0, 0], [0, 4]])])
    assert REUSE not in scorer.fast_paths()
    assert "differ" in scorer.dropped[REUSE]


def test_changed_weights_are_taken_up():
    model, boxes = lively("resnet18", **SHALLOW), covering_set((64, 64), (10, 10), 3).boxes
    scorer, images = ViewScorer(model, techniques=Techniques(reuse=True)), torch.randn(2, 3, 64, 64)
    for _ in range(2):
        assert_plain(model, images, boxes, scorer, [np.array([[1, 1], [4, 4]]), np.array([[1, 4], [2, 4]])])
        torch.testing.assert_close(scorer.logits(images), literal.forward(model, images, []), rtol=1e-4, atol=1e-4)
        for tensor in model.state_dict().values():
            tensor.copy_(tensor * 1.1)
        scorer.refresh()


@pytest.mark.parametrize(
    ("name", "options", "trimmed"),
    [
        ("vit_tiny_patch16_224", {}, True),
        ("deit_tiny_distilled_patch16_224", {}, True),
        ("vit_small_patch14_reg4_dinov2", {"qk_norm": True}, True),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}, False),
    ],
)
def test_the_class_token_block(name, options, trimmed):
    model, images = lively(name, img_size=32, **VIT_ARGS, **options), torch.randn(5, 3, 32, 32)
    scorer = ViewScorer(model)
    torch.testing.assert_close(scorer.logits(images), literal.forward(model, images, []), rtol=1e-4, atol=1e-5)
    assert any(isinstance(module, PrefixOnlyBlock) for module in scorer._engine.twin.modules()) == trimmed


class Awkward(nn.Module):
    """Cannot be traced, refuses channels-last, and runs out of memory above five images."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        if len(x) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.conv(x).view(len(x), -1)[:, :7]


def test_an_awkward_model_still_scores_and_the_batch_shrinks():
    model, images = Awkward(), torch.randn(23, 3, 8, 8)
    scorer = ViewScorer(model)
    torch.testing.assert_close(scorer.logits(images), torch.cat([model(part) for part in images.split(5)]))
    assert 1 <= scorer.batch_size <= 5


def test_the_guard_restores_the_float32_verdicts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 64), nn.ReLU(), nn.Linear(64, 10))
    images, masks = torch.randn(100, 3, 16, 16), covering_set((16, 16), (3, 3), 3)
    guarded = ViewScorer(model, mixed=True)
    exact, safe, unsafe = (
        np.array(
            [c.table for c in DoubleMasking(masks.boxes).certify(scorer, images, np.zeros(100, int), exhaustive=True)]
        )
        for scorer in (ViewScorer(model), guarded, ViewScorer(model, mixed=True, guard=False))
    )
    assert (unsafe != exact).any()
    assert (safe == exact).all()
    assert 0 < guarded.rescored < guarded.passes / 2


def test_other_threads_can_call_modules_during_tracing():
    results = []

    class Slow(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=lambda: results.append(nn.Linear(1, 1)(torch.ones(1))))
            thread.start()
            thread.join()
            return x

    assert isinstance(fuse(Slow(), torch.zeros(1, 3, 2, 2)), torch.fx.GraphModule)
    assert [type(result) for result in results] == [torch.Tensor] * 2  # one real run, and the trace


def test_reduced_precision_is_off_while_scoring_and_restored_after():
    def switches():
        return (
            torch.backends.cudnn.allow_tf32,
            torch.backends.cudnn.conv.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,
        )

    model, seen, before = nn.Flatten(), [], switches()
    model.register_forward_hook(lambda *_: seen.append(switches()))
    ViewScorer(model).logits(torch.ones(1, 1, 4, 4))
    assert set(seen) == {(False, "ieee", "ieee")}
    assert switches() == before
