"""Every public object gives each thread the answer that it would get alone."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import masksweep
from tasks.core.devices import true_float32
from tasks.defences.mask_sets import covering_set
from tasks.scoring import fast_paths
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import REUSE, ViewScorer
from tests.helpers import CNN, lively, run_here


@pytest.fixture(autouse=True)
def large_enough_for_reuse(monkeypatch):
    monkeypatch.setattr(fast_paths, "LEAST_MULTIPLY_ADDS", 0)


def together(work, arguments):
    """Run `work` on each of the arguments three times over, on three threads, and return the results in order."""
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(work, list(arguments) * 3))


def sensitive_cnn():
    """Return a CNN whose labels change from view to view, so that using another image's activations would show."""
    model = lively("test_resnet")
    with torch.no_grad():
        model.fc.bias -= model(torch.randn(32, 3, 64, 64)).mean(0)
    return model


def batches(side=64):
    return [torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]


def test_a_defended_model():
    defended = masksweep.DefendedModel(sensitive_cnn(), "5px", 3)

    def tables(images):
        return [each.table.tolist() for each in defended.certify(images, [0, 1], exhaustive=True)]

    alone = list(map(tables, batches()))
    assert REUSE in defended._scorer.fast_paths()
    assert len(np.unique(alone)) > 2
    assert together(tables, batches()) == alone * 3


def test_inputs_of_several_sizes():
    defended, inputs = masksweep.DefendedModel(sensitive_cnn(), "5px", 2), [batches(side)[0] for side in (32, 48, 64)]
    alone = [defended(images).tolist() for images in inputs]
    assert together(lambda images: defended(images).tolist(), inputs) == alone * 3


def test_a_masker():
    masker = masksweep.Masker(sensitive_cnn(), "greedy_3x3", patch="5px")

    def picks(images):
        return masker.boxes(images, torch.tensor([0, 1])).tolist()

    assert together(picks, batches()) == list(map(picks, batches())) * 3


def test_calls_that_share_a_model_in_training_mode():
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(3 * 16 * 16, 10)).train()
    model.register_forward_hook(lambda *_: None)  # so that the model itself runs, and no twin

    def labels(images):
        return masksweep.certify(model, images, [0, 1], patch="3px", masks=3)["one_mask"].map(list).tolist()

    assert together(labels, batches(16)) == list(map(labels, batches(16))) * 3
    assert all(module.training for module in model.modules())


def test_a_scorers_groups_may_be_used_in_any_order():
    scorer, boxes = (
        ViewScorer(sensitive_cnn(), techniques=Techniques(reuse=True)),
        covering_set((64, 64), (5, 5), 3).boxes,
    )
    views = np.array([0, 1]), np.array([0, 4]), np.array([8, 4])
    alone = [next(scorer.groups(images, boxes)).score(*views) for images in batches()]
    groups = [next(scorer.groups(images, boxes)) for images in batches()]
    torch.testing.assert_close(together(lambda group: group.score(*views), groups), alone * 3)


def test_tf32_stays_off_until_the_last_thread_has_finished():
    first, second, before = true_float32(), true_float32(), torch.backends.cudnn.conv.fp32_precision
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    second.__exit__(None, None, None)
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_another_threads_random_draws_are_not_held_against_a_model():
    stop = threading.Event()

    def draw():
        while not stop.wait(0.0001):
            torch.rand(1), random.random(), np.random.rand()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            rows = masksweep.certify(sensitive_cnn(), batches()[0], [0, 1], patch="5px", masks=2)
        finally:
            stop.set()
    assert len(rows) == 2


def test_random_weights_that_are_loaded_at_once_are_the_sweeps(here):
    run_here(models=[CNN], strategies=["pretrained"], seeds=[0, 1, 2])
    state = torch.get_rng_state()

    def head(seed):
        return masksweep.load_model("s", f"seed={seed}").model.fc.weight.tolist()

    assert together(head, range(3)) == list(map(head, range(3))) * 3
    assert torch.equal(torch.get_rng_state(), state)
