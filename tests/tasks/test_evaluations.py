"""Tests of the occlusion, attention, segmentation and attack evaluations."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import masksweep
from orchestrator.plan.loaded_cells import load_untrained
from tasks.defences import built_in
from tasks.evaluations import salient_drop
from tasks.evaluations.draws import random_tiles
from tasks.evaluations.feature_drop import drop_features
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.occlusion import Corner, PatchDrop, PixelDrop, Shuffle
from tasks.evaluations.segment import best_head_jaccard
from tasks.models.anatomy import recorded_attention, stages_of
from tests.helpers import CNN, TINY, VIT_ARGS, command, lively, plan_of, run_here, write_image


def chunk_of(indices=range(6), model=TINY, seed=0):
    """Make a chunk of digit images in which no pixel is black, with an untrained model."""
    loaded = load_untrained(plan_of(models=[model], seeds=seed).cells[0], torch.device("cpu"))
    decoded = loaded.images.decode(np.array(indices))
    return Chunk(loaded, replace(decoded, pixels=decoded.pixels.clamp(min=1)))  # so that black means blanked


def black(evaluation, chunk, repeat=0):
    """Flag the pixels [N, H, W] that an occlusion blanks."""
    return (chunk.preprocess.to_pixels(evaluation.occlude(chunk, repeat)[0]) == 0).all(dim=1).numpy()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 100))
def test_exactly_the_stated_number_of_tiles(rows, columns, percent):
    (tiles,) = random_tiles([np.random.default_rng(0)], (rows, columns), percent / 100)
    assert tiles.sum() == round(percent * rows * columns / 100)


def test_drops_blank_whole_tiles_in_black(here):
    chunk = chunk_of()
    assert (black(PatchDrop(drop="25%", grid="4x8"), chunk).sum(axis=(1, 2)) == 8 * 8 * 4).all()
    assert (black(PixelDrop(drop="10%"), chunk).sum(axis=(1, 2)) == 102).all()
    assert black(PatchDrop(drop=1, grid=14), chunk).all()
    assert not black(PatchDrop(drop=1, fill="mean"), chunk).any()
    plain, shifted = (black(PatchDrop(drop=0.5, grid=5, offset=offset), chunk) for offset in (0, 3))
    assert (shifted[:, 3:, 3:] == plain[:, :-3, :-3]).all()
    assert not shifted[:, :3].any()
    assert not shifted[:, :, :3].any()


def test_draws_depend_on_seed_image_and_repeat_alone(here):
    drop = PatchDrop(drop=0.5)
    whole = black(drop, chunk_of())
    assert (whole[[4, 2]] == black(drop, chunk_of([4, 2], CNN))).all()
    assert (whole[0] != whole[1]).any()
    assert (whole != black(drop, chunk_of(), repeat=1)).any()
    assert (whole != black(drop, chunk_of(seed=1))).any()


def test_shuffle_and_corner(here):
    chunk = chunk_of()
    moved = Shuffle(grid="4x2").occlude(chunk, 0)[0]

    def tiles(image):
        return sorted(tile.tolist() for band in image.split(8, 1) for tile in band.split(16, 2))

    assert not torch.equal(moved, chunk.images)
    assert tiles(moved[0]) == tiles(chunk.images[0])
    shown = ~black(Corner(corner="bottom_left"), chunk)
    assert shown[:, 14:, :18].all()
    assert shown.sum() == 6 * 18 * 18


def test_prefix_tokens_are_never_dropped():
    stages = stages_of(lively("deit_tiny_distilled_patch16_224", img_size=32, **VIT_ARGS))
    for share, count in ((1, 16), (0.25, 4)):
        kept = drop_features(torch.ones(3, 18, 5), stages, [np.random.default_rng(i) for i in range(3)], share)
        assert kept[:, :2].all()
        assert (kept == 0).all(dim=2).sum(dim=1).tolist() == [count] * 3


def test_feature_drop_equals_a_hook_and_runs_early_layers_once(here):
    chunk, calls = chunk_of(model=CNN), []
    model = chunk.loaded.model
    model.load_state_dict(lively("test_resnet").state_dict())
    steps = plan_of(models=[CNN], evaluations=[{"kind": "feature_drop"}]).cells[0].evaluations
    steps[0].evaluation._stages(chunk)
    chunk.loaded.open_model.layer1.register_forward_hook(lambda *_: calls.append(1))
    for evaluation in [step.evaluation for step in steps if step.evaluation.site > 1]:
        rngs = chunk.rngs("feature_drop", evaluation.site, evaluation.drop, 0)
        module = [model.layer2, model.layer3, model.layer4, model.global_pool][evaluation.site - 2]
        with module.register_forward_pre_hook(
            lambda _, x, rngs=rngs, e=evaluation: drop_features(x[0], stages_of(model), rngs, e.drop)
        ):
            expected = model(chunk.images)
        torch.testing.assert_close(evaluation.logits(chunk, chunk.images, 0), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 1


def test_attention_is_that_of_the_unfused_layer():
    model, images, seen = lively("vit_tiny_patch16_224", img_size=32, **VIT_ARGS), torch.randn(2, 3, 32, 32), []
    with recorded_attention(model) as maps:
        model(images)
    model.blocks[1].attn.fused_attn = False
    model.blocks[1].attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    model(images)
    torch.testing.assert_close(maps[1].flatten(2), seen[0][:, :, 0, 1:])


def test_tiles_by_attention_mass():
    attention = np.array([[0.5, 0.1], [0.3, 0.1]])
    counts = [salient_drop.tiles_holding(attention, share).sum() for share in (0, 0.5, 0.6, 1)]
    assert counts == [0, 1, 2, 4]
    assert salient_drop.tiles_holding(attention, 0.15, highest=False).tolist() == [[False, True], [False, True]]


def test_saliency_is_computed_once_for_all_levels_and_models(here, monkeypatch):
    run_here()
    assert command("save-model", "s.yaml", "-o", "eyes").code == 0
    calls = []
    monkeypatch.setattr(
        salient_drop, "recorded_attention", lambda *a, **k: calls.append(1) or recorded_attention(*a, **k)
    )
    evaluations = [
        {"kind": "salient_drop", "saliency": "./eyes", "drop": [0, 0.5]},
        {"kind": "attention", "under": "salient_drop", "saliency": "./eyes", "drop": 0.5, "region": "foreground"},
    ]
    opened = run_here(
        models=[TINY, CNN | {"preprocess": {"mean": 0.3, "interpolation": "bicubic"}}],
        strategies=None,
        evaluations=evaluations,
    )
    assert [state.status for state in opened.states] == ["done"] * 2
    assert len(calls) == 3
    areas = (
        masksweep.results("s.yaml")
        .query("metric == 'area_dropped' and model == 'cnn'")
        .set_index(["region", "drop"])["value"]
    )
    assert areas["foreground", 0] == 0 < areas["foreground", 0.5] <= areas["background", 0.5]


def test_jaccard_takes_the_best_head_and_ignores_void():
    truth = np.array([[1, 1, 255, 0], [2, 2, 2, 0]])
    kept = np.array([[[1, 1, 1, 1], [0, 0, 0, 0]], [[0, 0, 0, 0], [1, 0, 0, 0]]], bool)
    assert best_head_jaccard(kept, truth) == pytest.approx((2 / 3 + 1 / 3) / 2)
    assert best_head_jaccard(kept, truth * 0) is None


def test_segment_on_voc_and_evaluations_that_do_not_apply(here):
    write_image("voc/JPEGImages/a.jpg", size=(40, 80))
    (here / "voc/SegmentationClass").mkdir()
    truth = Image.fromarray(np.repeat([[7] * 20 + [0] * 60], 40, axis=0).astype(np.uint8))
    truth.putpalette(list(range(256)) * 3)
    truth.save("voc/SegmentationClass/a.png")
    evaluations = [
        {"kind": "segment", "mass": 1},
        {"kind": "attention", "under": "feature_drop", "drop": 0.5, "site": 2},
    ]
    opened = run_here(
        datasets=[{"name": "voc", "path": "voc"}, {"name": "digits", "limit": 5}],
        models=[TINY, CNN],
        strategies=None,
        evaluations=evaluations,
    )
    results = pd.read_parquet("results/sweeps/s/results.parquet")
    assert results.query("metric == 'jaccard'")[["dataset", "value"]].values.tolist() == [["voc", 0.25]]
    assert (results.query("model == 'cnn'")["status"] == "not applicable").all()
    assert "not applicable" in command("plan", "s.yaml").text
    assert {"segments.png", "attention.png", "arrays.npz", "examples.png"} <= {
        name for m in opened.states[2].manifests.values() for name in m.files
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a sweep's keys with a store that the tests share, so that its model is trained only once."""
    folder = tmp_path_factory.mktemp("trained")
    train = {"unmasked_epochs": 8, "epochs": 12, "optimizer": "adamw", "lr": 5e-3, "schedule": "one_cycle"}
    model = TINY | {"args": VIT_ARGS | {"embed_dim": 32, "depth": 2}}
    return {
        "folder": folder,
        "datasets": [{"name": "digits", "limit": {"eval": 60}}],
        "models": [model],
        "train": train,
    }


@pytest.mark.heavy
def test_the_attack_brackets_the_truth(trained):
    evaluations = [
        {"kind": "attack", "masks": 3, "steps": 15, "tries": 2},
        {"kind": "adversarial_patch", "masks": 3, "steps": 60, "patch": "12px"},
    ]
    opened = run_here(**trained, evaluations=evaluations)
    rows = next(opened.image_rows("attack")).to_pandas()
    held = rows["attacked"] == rows["label"]
    correct = rows["defended"] == rows["label"]
    assert 0 < rows["certified"].sum() <= held.sum() < correct.sum()
    assert held[rows["certified"]].all()
    patched = next(opened.image_rows("adversarial_patch")).to_pandas()
    assert (patched["prediction"] == patched["label"]).sum() < (patched["random_patch"] == patched["label"]).sum()


FEW_IMAGES = {"datasets": [{"name": "digits", "limit": {"eval": 12}}]}
ATTACKS = {
    "majority": {"masks": 3},
    "challenger, dropping": {"masks": 3, "inference": "challenger", "fill": "drop"},
    "cascade": {"masks": 6, "cascade": 0.6},
    "two patches": {"masks": 3, "patches": 2, "patch": "2px"},
    "any shape": {"masks": 2, "shape": "any", "patch": "2px"},
    "minority reports": {"defence": "detect", "masks": 3, "rule": "minority_reports", "threshold": 0.3},
    "hicert": {"defence": "detect", "masks": 3, "threshold": 0.5},
    "smooth": {"defence": "smooth", "band": 12, "stride": 4, "patch": "2px"},
}


@pytest.mark.heavy
def test_the_attack_leaves_each_defences_certificates_standing(trained):
    evaluations = [{"kind": "attack", "steps": 4, "tries": 1} | attack for attack in list(ATTACKS.values())[1:]]
    opened = run_here(**trained | FEW_IMAGES, evaluations=evaluations)
    (state,) = opened.states
    assert state.status == "done", state.cause
    for step in state.record.evaluations:
        values = {metric["metric"]: metric["value"] for metric in state.manifests[step.id].result["metrics"]}
        best = values["undefended_accuracy" if "detect" in step.title else "defended_accuracy"]
        assert values["certified_accuracy"] <= values["attacked_accuracy"] <= best
    assert len({rows.schema for rows in opened.image_rows("attack")}) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("name", ATTACKS)
def test_the_audit_catches_a_defence_that_covers_too_little(trained, monkeypatch, name):
    build_masks, build_bands = built_in._built.__wrapped__, built_in.SmoothingDefence.build

    def small_masks(defence, patch, image, unit):
        certifier = build_masks(defence, "1px", image, unit)
        certifier.views.boxes = np.minimum(certifier.views.boxes, 2)
        return certifier

    def untouched_bands(*arguments):
        certifier = build_bands(*arguments)
        certifier.touched[:] = False
        return certifier

    monkeypatch.setattr(built_in, "_built", cache(small_masks))
    monkeypatch.setattr(built_in.SmoothingDefence, "build", untouched_bands)
    attack = {"kind": "attack", "steps": 12, "tries": 1} | ATTACKS[name] | {"patch": "20px"}
    (state,) = run_here(**trained | FEW_IMAGES, evaluations=[attack]).states
    assert state.status == "failed"
    assert "AUDIT FAILED" in state.cause
    assert (trained["folder"] / f"results/failures/{state.missing[0]}/broken.png").exists()


def test_without_training_images_the_patch_is_fitted_on_images_set_aside(here):
    for number in range(9):
        write_image(f"d/{'ab'[number % 2]}/{number}.png", number)
    opened = run_here(
        datasets=[{"name": "d", "path": "d"}],
        strategies=None,
        evaluations=[{"kind": "adversarial_patch", "masks": 2, "steps": 2}],
    )
    arrays = np.load(next(here.glob("results/steps/*/arrays.npz")))
    assert len(next(opened.image_rows(None))) == 5
    assert len(arrays["set_aside"]) == 4
    assert 0 <= arrays["patch"].min() <= arrays["patch"].max() <= 1
