"""Dropped tokens and windows, against literal loops."""

import copy

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import masksweep
from benchmarks import literal
from tasks.core.boxes import blank, remaining_units
from tasks.core.sizes import MaskUnit
from tasks.defences.mask_sets import covering_set
from tasks.scoring import tape
from tasks.scoring.token_scorers import SHARED_WINDOWS, scorer_for
from tasks.scoring.twins import FUSED
from tasks.training.grad_cam import grad_cam
from tests.helpers import TINY, VIT_ARGS, WINDOWED, lively, training_of
from tests.standin import StandIn

SIZE = (32, 32)
ARGS = {"img_size": 32, "patch_size": 4, "embed_dim": 16, "depth": 3, "num_heads": 2}
CASES = {  # the architecture, its arguments, the window and the local blocks
    "class token": ("vit_tiny_patch16_224", {}, None, None),
    "average": ("vit_tiny_patch16_224", {"global_pool": "avg"}, None, None),
    "registers": ("vit_small_patch14_reg4_dinov2", {}, None, None),
    "distilled": ("deit_tiny_distilled_patch16_224", {}, None, None),
    "columns": ("vit_tiny_patch16_224", {}, (8, 1), 3),
    "columns, average": ("vit_tiny_patch16_224", {"global_pool": "avg"}, (8, 1), 3),
    "squares, one local": ("vit_tiny_patch16_224", {"pre_norm": True}, (2, 2), 1),
    "squares, average, none local": ("vit_tiny_patch16_224", {"global_pool": "avg"}, (2, 2), 0),
}


def case(name):
    """Return a scorer for one of the cases, and a function that gives an image's literal logits under boxes."""
    arch, args, window, local = CASES[name]
    model = lively(arch, **ARGS | args)
    for parameter in model.parameters():
        parameter.data *= 8 if parameter.ndim > 1 else 1
    if window is None:
        return scorer_for(model, drop=True), lambda image, boxes: literal.dropped(model, image, boxes)
    scorer = scorer_for(masksweep.windowed(model, "{}x{}".format(*window), local))
    return scorer, lambda image, boxes: literal.windowed(model, image, boxes, window, local)


def scored(scorer, images, boxes, image, pairs):
    (logits,) = [group.score(image, *pairs.T) for group in scorer.groups(images, boxes)]
    return logits


@pytest.mark.parametrize("name", CASES)
def test_views_equal_the_literal_loop(name):
    (scorer, plain), images, rng = case(name), torch.randn(3, 3, *SIZE), np.random.default_rng(0)
    for unit in (scorer.unit(SIZE), MaskUnit()):  # boxes of pixels leave some tokens half masked
        boxes = covering_set(SIZE, (5, 5), 6, unit).boxes
        image, pairs = rng.integers(3, size=12), rng.integers(len(boxes), size=(12, 2))
        expected = torch.stack([plain(images[i], boxes[pair]) for i, pair in zip(image, pairs, strict=True)])
        torch.testing.assert_close(scored(scorer, images, boxes, image, pairs), expected, rtol=1e-4, atol=1e-4)
        ours = scorer.with_gradients(images, image, boxes[pairs])
        weight = scorer.model.patch_embed.proj.weight
        gradients = [torch.autograd.grad(logits.square().sum(), weight)[0] for logits in (ours, expected)]
        assert (gradients[0] - gradients[1]).abs().max() < 1e-4 * gradients[1].abs().max()
    torch.testing.assert_close(scorer.model(images)[0], plain(images[0], []), rtol=1e-4, atol=1e-4)
    assert scorer.fast_paths() >= {FUSED} | ({SHARED_WINDOWS} if CASES[name][2] else set())


@pytest.mark.parametrize("name", CASES)
def test_what_lies_under_a_mask_never_reaches_the_logits(name):
    scorer, _ = case(name)
    boxes = covering_set(SIZE, (5, 5), 4, scorer.unit(SIZE)).boxes
    pairs = np.transpose(np.triu_indices(len(boxes)))
    images, image = torch.randn(1, 3, *SIZE).repeat(len(pairs), 1, 1, 1), np.arange(len(pairs))
    expected = scored(scorer, images, boxes, image, pairs)
    for value in (torch.nan, 1e30):
        poisoned = blank(images, torch.from_numpy(boxes[pairs]), value)
        assert expected.isfinite().all()
        assert torch.equal(scored(scorer, poisoned, boxes, image, pairs), expected)
        assert scorer.with_gradients(poisoned, image, boxes[pairs]).isfinite().all()


@pytest.mark.parametrize("name", ["class token", "columns", "squares, one local"])
def test_cudnns_attention_is_not_used_on_shapes_that_keep_changing(name, monkeypatch):
    def attention(*args, real=F.scaled_dot_product_attention, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*args, **kwargs)

    (scorer, _), images, allowed = case(name), torch.randn(2, 3, *SIZE), []
    boxes = covering_set(SIZE, (5, 5), 4, scorer.unit(SIZE)).boxes
    scored(scorer, images, boxes, np.arange(2), np.eye(2, dtype=int))  # the first call also runs the whole model
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    scored(scorer, images, boxes, np.arange(2), np.eye(2, dtype=int))
    scorer.with_gradients(images, np.arange(2), boxes[np.eye(2, dtype=int)])
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@given(st.lists(st.tuples(*[st.integers(-2, 14)] * 4), max_size=4), st.sampled_from([(1, 1), (4, 3), (12, 2)]))
def test_a_unit_goes_exactly_when_all_its_pixels_are_masked(boxes, unit):
    boxes = np.array(boxes, int).reshape(1, -1, 4)
    seen = F.avg_pool2d(blank(torch.ones(1, 1, 12, 12), torch.from_numpy(boxes)), unit).flatten(1).numpy()
    kept, untouched = remaining_units(boxes, (12, 12), MaskUnit(unit))
    assert np.array_equal(kept, seen > 0)
    assert untouched == np.isin(seen, (0, 1)).all()


def test_a_view_that_hides_every_window_is_scored_blank():
    scorer, _ = case("columns")
    everything, images = np.array([[0, 0, 32, 32]]), torch.randn(2, 3, *SIZE)
    logits = scored(scorer, images, everything, np.arange(2), np.zeros((2, 2), int))
    torch.testing.assert_close(logits, scorer.model(torch.zeros_like(images)))


@pytest.mark.parametrize("window", ["14x2", "2x2"])
def test_patchcures_window_logits(shared, window):
    saved = safetensors.torch.load_file(shared / "expected/windows.safetensors")
    args = dict(img_size=56, patch_size=4, embed_dim=16, depth=2, num_heads=2, num_classes=5, global_pool="avg")
    model = masksweep.windowed(timm.create_model("vit_tiny_patch16_224", **args), window).eval()
    model.load_state_dict({key[8:]: value for key, value in saved.items() if key.startswith("weights.")})
    images, expected = saved["images"].float(), saved[f"window_logits.{window}"]
    torch.testing.assert_close(model.local(model.windows(images)), expected.flatten(0, 2), rtol=1e-4, atol=1e-5)
    left_two = np.tile([0, 0, 56, 16], (4, 1, 1))
    torch.testing.assert_close(scorer_for(model).logits(images, left_two), expected[:, :, 2:].mean(dim=(1, 2)))


def test_local_blocks_run_once_an_image(monkeypatch):
    (scorer, _), images, windows = case("columns"), torch.randn(5, 3, *SIZE), []
    scorer.prepare(images)
    scorer._engine.twin.blocks[0].register_forward_pre_hook(lambda _, inputs: windows.append(len(inputs[0])))
    defence = masksweep.DefendedModel(scorer.model, "5px", 7)._ready(images)[1]
    assert {one.passes for one in defence.certify(scorer, images, np.zeros(5, int), exhaustive=True)} == {28}
    assert sum(windows) == 5 * 8


@pytest.mark.parametrize("strategy", ["grid_6x6", "recall"])
@pytest.mark.parametrize("local", [1, 2])
def test_training_from_the_searchs_record_changes_no_weight(here, monkeypatch, strategy, local):
    replayed, replay = [], tape.Tape.replay
    monkeypatch.setattr(tape.Tape, "replay", lambda *args: replayed.append(1) or replay(*args))
    model = WINDOWED | {"args": VIT_ARGS | {"patch_size": [4, 2]}, "local_blocks": local}
    ours, plain = (training_of(strategy, model, images=12) for _ in range(2))
    ours.backward.micro_batch.size = 3
    ours.run()
    steps = len(replayed)
    monkeypatch.setattr(tape, "host_memory_share", lambda device: 0)
    plain.run()
    assert len(replayed) == steps == 2 * (3 + 2)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())


def test_a_model_with_dropout_is_not_taped():
    for args, taped in (({}, True), ({"proj_drop_rate": 0.1}, False), ({"drop_path_rate": 0.1}, False)):
        assert tape.can_be_taped(masksweep.windowed(lively("vit_tiny_patch16_224", **ARGS | args), "8x1")) == taped


@pytest.mark.parametrize("name", ["class token", "columns", "squares, one local"])
def test_mixed_precision_on_a_card_gives_the_float32_verdicts(name):
    model, images = case(name)[0].model, torch.randn(6, 3, *SIZE)
    defended = masksweep.DefendedModel(model, "5px", 4, "drop")
    expected, defence = defended.certify(images, [0] * 6, exhaustive=True), defended._ready(images)[1]
    with StandIn(tensor_cores=True) as card:
        scorer = scorer_for(copy.deepcopy(model).to(card.device), drop=True, mixed=True)
        found = defence.certify(scorer, images.to(card.device), np.zeros(6, int), exhaustive=True)
    assert scorer.margin
    assert all(np.array_equal(a.table, b.table) for a, b in zip(found, expected, strict=True))


def literal_grad_cam(logits_of, layer, label):
    """Return Grad-CAM values [positions] from the tensors that enter `layer`, each [1, 1 + positions, channels]."""
    seen = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        gradients = torch.autograd.grad(logits_of()[label], seen)
    features, gradient = (torch.cat([t[0, 1:] for t in tensors]) for tensors in (seen, gradients))
    return (features.detach() @ gradient.mean(dim=0)).relu()


@pytest.mark.parametrize("name", ["painted", "class token", "columns"])
def test_grad_cam_of_a_vit(name):
    (scorer, plain), images = case("class token" if name == "painted" else name), torch.randn(3, 3, *SIZE)
    boxes, labels = np.array([[[0, 0, 32, 8]], [[0, 8, 32, 12]], [[0, 24, 32, 32]]]), np.array([1, 2, 3])
    if name == "painted":
        scorer = scorer_for(model := scorer.model)

        def plain(image, own):
            return model(blank(image[None], torch.from_numpy(own[None])))[0]

    for ours, image, own, label in zip(grad_cam(scorer, images, labels, boxes), images, boxes, labels, strict=True):
        values = literal_grad_cam(lambda: plain(image, own), scorer.model.blocks[-1], label)  # noqa: B023
        kept = torch.from_numpy(remaining_units(own[None], SIZE, MaskUnit((4, 4)))[0] | (name == "painted")).view(8, 8)
        grid = torch.zeros(8, 8)
        (grid.T if name == "columns" else grid)[kept.T if name == "columns" else kept] = values
        expected = F.interpolate(grid[None, None], SIZE, mode="bilinear")[0, 0]
        assert expected.any()
        assert (ours - expected).abs().max() < 1e-3 * expected.max()


def test_gutout_masks_what_a_cnn_looks_at_and_then_what_it_looks_at_next():
    model, images = lively("resnet10t", output_stride=8), torch.randn(4, 3, 64, 64)
    labels, boxes = torch.arange(4), covering_set((64, 64), (9, 9), 3).boxes
    picks = masksweep.Masker(model, "gutout", patch="9px").boxes(images, labels)[:, 0]
    for image, label, pair in zip(images, labels, picks, strict=True):
        for done in (0, 1):
            features = model.forward_features(blank(image[None], torch.from_numpy(pair[None, :done])))
            cam = (features * model.fc.weight[label].view(1, -1, 1, 1)).sum(dim=1, keepdim=True).relu()
            cam = F.interpolate(cam, (64, 64), mode="bilinear")[0, 0].detach()
            assert pair[done].tolist() == max(boxes.tolist(), key=lambda b: cam[b[0] : b[2], b[1] : b[3]].sum())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def test_grad_cam_points_somewhere_when_the_last_stage_is_one_position():
    maps = grad_cam(scorer_for(lively("resnet10t")), torch.randn(8, 3, *SIZE), np.arange(8), np.zeros((8, 0, 4), int))
    assert (maps.std(dim=(1, 2)) > 0.1 * maps.mean(dim=(1, 2))).sum() >= 4


def test_a_training_step_with_dropped_tokens_is_the_literal_one(here):
    training = training_of("cutout", TINY, images=4, epochs=1, fill="drop", momentum=0)
    model, chosen, choose = copy.deepcopy(training.model), [], training._choose
    training._choose = lambda *args: chosen.append((args[2], args[1].labels, choose(*args))) or chosen[-1][2]
    training.run()
    ((images, labels, choice),) = chosen
    logits = torch.stack([literal.dropped(model, *view) for view in zip(images, choice.boxes[:, 0], strict=True)])
    F.cross_entropy(logits, torch.from_numpy(labels)).backward()
    for ours, before in zip(training.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours, before - 0.01 * before.grad)


def test_what_cannot_drop_tokens_says_why():
    images, hooked = torch.randn(1, 3, *SIZE), lively("vit_tiny_patch16_224", **ARGS)
    hooked.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    for model, cause in (
        (lively("test_resnet"), "only a plain ViT"),
        (hooked, "hooks"),
        (lively("vit_tiny_patch16_224", **ARGS | {"patch_size": 5}), "whole number"),
    ):
        with pytest.raises(masksweep.InputError, match=cause):
            masksweep.certify(model, images, [0], patch="5px", fill="drop")
    with pytest.raises(masksweep.InputError, match="masker.logits"):
        masksweep.Masker(hooked, "rand", patch="5px", fill="drop")(images, torch.tensor([0]))
