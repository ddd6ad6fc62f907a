"""Every strategy and evaluation on the stand-in card: the CPU's results, by the fast paths, with few waits."""

import logging
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.store import layout
from tasks.checks.suite import device_checks
from tasks.core.devices import UnusableGpu, take_gpu
from tasks.core.registry import EVALUATIONS, STRATEGIES
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.tally import run_chunk
from tasks.scoring import fast_paths, reuse
from tasks.scoring.scorer import REUSE
from tasks.scoring.twins import CLASS_TOKEN, FUSED
from tasks.training.backward import place_for_training
from tasks.training.hooks import TrainingHooks
from tests.helpers import CNN, TINY, WINDOWED, command, lively, on_host, plan_of, run_here, training_of
from tests.standin import StandIn

MODELS = pytest.mark.parametrize("model", [TINY, CNN], ids=["vit", "cnn"])
# Host synchronisations a training step: one for the step's totals, and for each search one a round and one to audit.
STEP_WAITS = dict.fromkeys(("plain", "cutout", "rand", "rand_3x3", "rand_6x6"), 1) | {"greedy": 6}
STEP_WAITS |= dict.fromkeys(("grid_3x3", "grid_6x6", "greedy_3x3", "greedy_6x6"), 4) | {"worst_random": 5, "recall": 5}
STEP_WAITS |= {"band": 1, "adversarial": 1, "gutout": 5, "gutout_3x3": 3, "gutout_6x6": 3}
# For each evaluation: its settings, and its synchronisations a chunk. Double masking waits once a round.
CHUNK_WAITS = {
    "certify": ({"masks": 3, "exhaustive": True}, 5),
    "attack": ({"masks": 3, "steps": 6, "tries": 2}, 60),
    "adversarial_patch": ({"masks": 3, "steps": 20}, 40),
    "patch_drop": ({"drop": 0.5, "grid": 5, "offset": 2}, 2),
    "pixel_drop": ({"drop": 0.5, "repeats": 2}, 3),
    "classify": ({}, 4),
    "shuffle": ({"grid": 4}, 2),
    "corner": ({"corner": "top_left"}, 2),
    "salient_drop": ({"drop": 0.5, "region": "foreground"}, 3),
    "feature_drop": ({"drop": 0.5, "site": 2}, 2),
    "attention": ({"under": "pixel_drop", "drop": 0.5}, 3),
    "segment": ({}, 3),
    "detect": ({"masks": 3, "rule": "hicert", "threshold": 0.1}, 4),
    "smooth": ({"band": 6, "stride": 4}, 3),
}


@pytest.fixture
def reuse_always_pays(monkeypatch):
    """Have a scorer on the card choose reuse, as for a large model. The stand-in's own timings are the CPU's."""
    monkeypatch.setattr(fast_paths, "reuse_pays", lambda reuser, boxes: reuser.device.type != "cpu")
    monkeypatch.setattr(fast_paths, "is_faster", lambda work, rival, device: bool([work(), rival()]))


def built_in(registry):
    return {kind for kind, cls in registry.all().items() if cls.__module__.startswith("tasks.")}


def test_no_strategy_or_evaluation_is_left_out():
    assert STEP_WAITS.keys() == built_in(STRATEGIES) - {"pretrained"}
    assert CHUNK_WAITS.keys() == built_in(EVALUATIONS)


class CountsWaits(TrainingHooks):
    """Records the card's host synchronisations in each optimiser step."""

    def __init__(self, card):
        self.card, self.steps = card, []

    def report(self, share_done, curve):
        self.steps.append(self.card.waits.copy())
        self.card.waits.clear()


@MODELS
@pytest.mark.parametrize("strategy", STEP_WAITS)
def test_strategies(here, reuse_always_pays, model, strategy):
    options = {"images": 2 if strategy == "grid_6x6" else 3, "batch_size": 3, "batch_norm": "frozen"}
    (plain := training_of(strategy, model, **options)).run()
    with StandIn() as card:
        ours, counter = training_of(strategy, model, device=card.device, **options), CountsWaits(card)
        ours.run(counter)
        weights, picks = on_host(ours.model), ours.example_picks(2)[1]
    torch.testing.assert_close(weights, plain.model.state_dict(), rtol=1e-3, atol=1e-5)
    assert np.array_equal(picks, plain.example_picks(2)[1])
    assert counter.steps[-1].total() <= STEP_WAITS[strategy], counter.steps[-1]
    if ours.strategy.searches and "gutout" not in strategy:
        reuses = {REUSE} if strategy not in ("recall", "worst_random") else set()
        assert ours.scorer.fast_paths() >= {FUSED} | ({CLASS_TOKEN} if model is TINY else reuses)
        assert (
            not ours.scorer.dropped and not ours.scorer._reuse.reuser.pools if model is CNN else not ours.scorer.dropped
        )


@pytest.mark.parametrize("model", [TINY, WINDOWED], ids=["tokens", "windows"])
@pytest.mark.parametrize("strategy", ["cutout", "band", "grid_6x6", "gutout_6x6"])
def test_strategies_that_drop(here, model, strategy):
    (plain := training_of(strategy, model, images=3, fill="drop")).run()
    with StandIn() as card:
        ours, counter = training_of(strategy, model, images=3, device=card.device, fill="drop"), CountsWaits(card)
        ours.run(counter)
        torch.testing.assert_close(on_host(ours.model), plain.model.state_dict(), rtol=1e-3, atol=1e-5)
    assert counter.steps[-1].total() <= STEP_WAITS[strategy], counter.steps[-1]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("recipe", [{"search": "frozen", "optimizer": "adamw", "lr": 1e-4}, {"precision": "mixed"}])
@pytest.mark.heavy
def test_recipes_with_batch_norm(here, kind, recipe):
    options = {"model": CNN | {"image_size": 64}, "images": 8, "unmasked_epochs": 1, "epochs": 1} | recipe
    (plain := training_of("greedy", **options)).run()
    with StandIn(kind, tensor_cores=True) as card:
        (ours := training_of("greedy", device=card.device, **options)).run()
    losses = [[point["loss"] or 0 for point in run.state.curve] for run in (ours, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03 if "precision" in recipe else 1e-4)


def test_the_whole_recipe_with_validation_and_a_shared_unmasked_phase(here):
    train = {"epochs": 2, "unmasked_epochs": 1, "batch_size": 8, "warmup_epochs": 1, "augment": "crop_flip"}
    train |= {"ema": 0.5, "clip_grad": 0.5, "layer_decay": 0.7, "label_smoothing": 0.1, "freeze": "patch_embed"}
    sweep = {"datasets": [{"name": "digits", "limit": 8, "holdout": "10%"}], "strategies": ["rand"], "train": train}
    plain = run_here(location="on_cpu", **sweep)
    with StandIn() as card:
        ours = run_here(location="on_card", device=card.device, **sweep)
    curves = [opened.store.table(opened.states[0].training, layout.CURVES).to_pandas() for opened in (ours, plain)]
    columns = ["loss", "lr", "clean_accuracy", "certified_accuracy"]
    assert curves[0][columns].notna().all(axis=None)
    pd.testing.assert_frame_equal(curves[0][columns], curves[1][columns], rtol=1e-4)


@pytest.fixture(scope="module")
def saliency(tmp_path_factory):
    """The folder of a saved tiny ViT, for use as a saliency model."""
    run_here(folder := tmp_path_factory.mktemp("saliency"))
    assert command("save-model", folder / "s.yaml", "--store", folder / "results", "-o", folder / "eyes").code == 0
    return str(folder / "eyes")


def evaluated(cell, device, card=None):
    """Run a cell's evaluation, and return the model and the result. A CUDA card does not count the set-up's waits."""
    loaded = load_untrained(cell, torch.device("cpu") if card is None else device)
    evaluation, decoded = cell.evaluations[0].evaluation, loaded.images.decode(np.arange(8))
    if card is not None and device.type == "cuda":
        run_chunk(evaluation, Chunk(loaded, decoded), evaluation.prepare(loaded))  # sets up and checks the fast paths
        card.waits.clear()
    return loaded, run_chunk(evaluation, Chunk(loaded, decoded), evaluation.prepare(loaded))


@pytest.mark.parametrize(
    ("model", "kind"),
    [(TINY, kind) for kind in CHUNK_WAITS]
    + [(CNN, kind) for kind in CHUNK_WAITS if kind not in ("attention", "segment")],
    ids=lambda value: value if isinstance(value, str) else value["name"],
)
def test_evaluations(here, reuse_always_pays, saliency, model, kind):
    settings, waits = CHUNK_WAITS[kind]
    settings = settings | ({"saliency": saliency} if kind == "salient_drop" else {})
    (cell,) = plan_of(models=[model], strategies=None, evaluations=[{"kind": kind} | settings]).cells
    expected = evaluated(cell, "cpu")[1]
    for device in ("cuda", "mps"):
        with StandIn(device) as card:
            loaded, part = evaluated(cell, card.device, card)
        pd.testing.assert_frame_equal(part.rows.to_pandas(), expected.rows.to_pandas())
        for name, array in (expected.sums | expected.examples).items():
            np.testing.assert_allclose((part.sums | part.examples)[name], array, rtol=1e-4, atol=name == "examples")
        if device == "cuda":
            assert card.waits.total() <= waits, card.waits
        for scorer in [value for key, value in loaded._kept.items() if key[0] == "scorer"]:
            reuses = {REUSE} if "masks" in settings and device == "cuda" else set()
            assert scorer.fast_paths() >= {FUSED} | ({CLASS_TOKEN} if model is TINY else reuses)
            assert not scorer.dropped
            assert device == "cuda" or REUSE not in scorer.fast_paths()


@pytest.mark.parametrize("model", [TINY, WINDOWED], ids=["tokens", "windows"])
@pytest.mark.parametrize("kind", ["certify", "attack", "smooth"])
def test_evaluations_that_drop(here, model, kind):
    settings, waits = CHUNK_WAITS[kind]
    settings = settings | {"kind": kind, "fill": "drop"} | ({} if kind == "smooth" else {"masks": 6})
    (cell,) = plan_of(models=[model], strategies=None, evaluations=[settings]).cells
    expected = evaluated(cell, "cpu")[1]
    with StandIn() as card:
        part = evaluated(cell, card.device, card)[1]
    assert part.rows.equals(expected.rows), card.waits
    assert card.waits.total() <= waits, card.waits


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "attack", "defence": "lgs", "target": "least_likely", "steps": 3, "tries": 1, "starts": 3},
        {"kind": "attack", "defence": "jpeg", "adaptive": False, "steps": 3, "tries": 1, "starts": 0},
        {"kind": "attack", "masks": 2, "method": "random_search", "queries": 9, "target": "random"},
        {"kind": "adversarial_patch", "defence": "lgs", "steps": 3, "rotate": 20, "scale": 0.7, "outline": "circle"},
        {"kind": "adversarial_patch", "defence": "none", "method": "random_search", "queries": 4},
    ],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_attacks(here, settings):
    (cell,) = plan_of(strategies=None, evaluations=[settings]).cells
    expected = evaluated(cell, "cpu")[1]
    for device in ("cuda", "mps"):
        with StandIn(device) as card:
            assert evaluated(cell, card.device, card)[1].rows.equals(expected.rows)


@MODELS
def test_the_cascade_and_positions(here, reuse_always_pays, model):
    settings = {"kind": "certify", "masks": 5, "cascade": 0.12, "positions": True}
    (cell,) = plan_of(models=[model], strategies=None, evaluations=[settings]).cells
    expected = evaluated(cell, "cpu")[1]
    with StandIn() as card:
        part = evaluated(cell, card.device, card)[1]
    assert part.rows.equals(expected.rows)
    assert card.waits.total() <= 40, card.waits


def test_mps_trains_in_the_default_layout():
    for kind, channels_last in (("cuda", True), ("mps", False)):
        with StandIn(kind) as card:
            weight = place_for_training(lively("test_resnet"), card.device).conv1[0].weight
        assert weight.is_contiguous() != channels_last


def test_a_card_without_native_bfloat16_trains_in_float32_and_says_so(here, caplog):
    (plain := training_of("rand")).run()
    with StandIn(bfloat16=False) as card, caplog.at_level(logging.WARNING):
        (ours := training_of("rand", device=card.device, precision="mixed")).run()
        torch.testing.assert_close(on_host(ours.model), plain.model.state_dict())
    assert "stand-in has no native bfloat16" in caplog.text


def test_an_unsupported_card_is_refused_with_pytorchs_reasons(monkeypatch):
    def no_kernel(*args):
        warnings.warn("sm_61 is not compatible\nwith this PyTorch", stacklevel=1)
        raise RuntimeError("CUDA error: no kernel image is available")

    with StandIn() as card:
        assert take_gpu(0, 0.25) == card.device
        assert card.share == 0.25
        monkeypatch.setattr(torch.nn.functional, "conv2d", no_kernel)
        with pytest.raises(UnusableGpu, match="no kernel image.* sm_61 is not compatible with.*gpus_per_replica=0"):
            take_gpu()


def findings(device):
    """Run the device checks that need no compiler, and return their findings by name."""
    return {check.name: check.run() for check in device_checks(device) if "compile" not in check.name}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.heavy
def test_the_device_checks_pass(kind):
    with StandIn(kind, tensor_cores=True) as card:
        assert not [finding for finding in findings(card.device).values() if finding.status != "ok"]


@pytest.mark.heavy
def test_the_device_checks_name_the_path_that_is_broken(monkeypatch):
    monkeypatch.setattr(reuse._Pass, "_taps", lambda *args, real=reuse._Pass._taps: real(*args)[:, ::-1].copy())
    monkeypatch.setattr("tasks.training.gradients.Gradients.restart", lambda self: None)
    with StandIn(bfloat16=False, tensor_cores=True) as card:
        found = findings(card.device)
    assert "dropped reused activations: its logits differ" in found["certificate, float32"].detail
    assert "weights differ" in found["micro-batches"].detail
    assert "bfloat16" in found["training, mixed"].detail
    assert [finding.status for finding in found.values()] == [*["FAILED"] * 3, "ok", "warning", *["ok"] * 3, "FAILED"]


@pytest.mark.skipif(not torch.cuda.is_available() and not torch.backends.mps.is_available(), reason="needs a GPU")
def test_a_real_gpu_passes_the_device_checks():
    assert not [finding for check in device_checks(take_gpu()) if (finding := check.run()).status == "FAILED"]
