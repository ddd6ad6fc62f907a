"""Training, evaluation and scoring stay within a device's memory, shown on a small stand-in GPU."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orchestrator.execute.training import train
from orchestrator.plan.loaded_cells import load_untrained
from tasks.core import resource_limits
from tasks.core.devices import take_gpu
from tasks.core.errors import InputError
from tasks.core.memory import BatchSize, host_memory_share
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.evaluations.loaded_model import Chunk
from tasks.scoring import fast_paths
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import REUSE, ViewScorer
from tasks.training import backward
from tasks.training.search import grid_pair, search
from tests.helpers import CNN, TINY, lively, on_host, open_cell, plan_of, training_of
from tests.standin import StandIn

NOT_NUMBERS = ("one_mask", "failing_pair", "method_used")


@given(count=st.integers(0, 100), start=st.integers(1, 64), limits=st.lists(st.integers(1, 64), min_size=1))
def test_shrinking_batches_cover_every_item_once(count, start, limits):
    def work(part):
        if len(items := list(range(count))[part]) > (limits.pop() if len(limits) > 1 else limits[0]):
            raise torch.OutOfMemoryError
        return items

    assert [item for batch in BatchSize(start).over(count, work) for item in batch] == list(range(count))


def squeezed(work, share=0.4):
    """Run `work(card, start)` with ample memory, and then with a share of what it used after calling `start()`."""
    results, marks = [], []
    for tight in (False, True):
        with StandIn() as card:

            def start(card=card, tight=tight):
                gc.collect()
                marks.append(card.used)
                card.peak = card.used
                if tight:
                    card.capacity = card.used + int(share * (marks[1] - marks[0]))

            results.append(work(card, start))
            marks.append(card.peak)
    assert card.refusals
    return results


@pytest.mark.parametrize(("model", "recipe"), [(TINY, {}), (CNN, {"batch_norm": "frozen"})], ids=["vit", "cnn"])
def test_micro_batches_give_the_whole_batchs_weights(here, caplog, model, recipe):
    def train(card, start):
        training = training_of("rand", model, images=70, device=card.device, batch_size=64, **recipe)
        start()
        training.run()
        return on_host(training.model), [(point["loss"], point["accuracy"]) for point in training.state.curve]

    whole, parts = squeezed(train)
    torch.testing.assert_close(parts, whole, rtol=1e-4, atol=1e-6)
    assert "in micro-batches of 16" in caplog.text


def test_a_cpu_takes_micro_batches_before_the_machine_runs_short(here, monkeypatch):
    (whole := training_of("rand")).run()
    monkeypatch.setattr(backward, "host_memory_share", lambda device: 600_000)
    (parts := training_of("rand")).run()
    assert 1 < parts.backward.micro_batch.size < whole.backward.micro_batch.size == 8
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict(), rtol=1e-4, atol=1e-6)


def test_batch_statistics_are_never_split_and_the_remedies_are_named(here):
    def train(card, start):
        training = training_of("rand", CNN, images=64, device=card.device, batch_size=64)
        start()
        training.run()

    with pytest.raises(InputError, match="64 images.*batch norm.*replicas.*batch_norm=frozen.*batch_size.*mixed"):
        squeezed(train)


@pytest.mark.parametrize(
    "evaluation",
    [
        {"kind": "attack", "masks": 3, "steps": 2, "tries": 1, "patch": "9px"},
        {"kind": "adversarial_patch", "masks": 2, "steps": 3},
        {"kind": "feature_drop", "drop": 0.5, "site": 2},
        {"kind": "attention"},
        {"kind": "segment"},
    ],
    ids=lambda evaluation: evaluation["kind"],
)
def test_evaluations_halve_their_batch(here, evaluation):
    model = TINY | {"args": {"patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 2}}
    data = [{"name": "digits", "limit": {"train": 16, "eval": 30}}]
    (cell,) = plan_of(datasets=data, models=[model], strategies=None, evaluations=[evaluation]).cells
    evaluation = cell.evaluations[0].evaluation

    def run(card, start):
        loaded = load_untrained(cell, card.device)
        loaded.techniques = Techniques(batch_size=4)  # so that it is not the scorer that runs short
        chunk = Chunk(loaded, loaded.images.decode(np.arange(30)))
        loaded.scorer(), loaded.open_model
        start()
        outcome = evaluation.run(chunk, prepared := evaluation.prepare(loaded))
        columns = {name: values for name, values in outcome.rows.items() if name not in NOT_NUMBERS}
        return {name: np.array(values, float) for name, values in (columns | outcome.sums | prepared).items()}

    whole, parts = squeezed(run, 0.4 if evaluation.kind != "feature_drop" else 0.6)
    for name, values in whole.items():
        np.testing.assert_allclose(parts[name], values, atol=1e-3)


def reusing(card, **techniques):
    """Return a prepared scorer for a small model with ResNet-50's proportions, with its images and masks."""
    model = lively("resnet50", layers=(1, 1, 1, 1), channels=(16, 32, 64, 64)).to(card.device)
    scorer = ViewScorer(model, techniques=Techniques(batch_size=256, **techniques))
    scorer.prepare(images := torch.randn(6, 3, 96, 96).to(card.device))
    card.peak = card.used
    return scorer, images, covering_set((96, 96), (16, 16), 3)


@pytest.mark.parametrize("share", [1, 0.25])
def test_reuse_stays_within_its_budget_of_its_share_of_the_card(share):
    with StandIn(capacity=400 << 20) as card:
        take_gpu(0, share)
        scorer, images, masks = reusing(card, reuse=True)
        before, budget = card.used, fast_paths.reuse_budget(card.device)
        DoubleMasking(masks.boxes).certify(scorer, images, np.zeros(6, int), exhaustive=True)
    assert REUSE in scorer.fast_paths()
    assert not card.refusals
    assert card.used == before + 4 * scorer.classes  # the audit keeps a tolerance for each class
    assert budget / 3 < card.peak - before <= budget <= share * card.capacity / 3


def test_rejected_reuse_keeps_nothing(monkeypatch):
    monkeypatch.setattr(fast_paths, "reuse_pays", lambda reuser, boxes: True)
    monkeypatch.setattr(fast_paths, "is_faster", lambda work, rival, device: work() is None)
    with StandIn() as card:
        scorer, images, masks = reusing(card)
        before, group = card.used, next(scorer.groups(images, masks.boxes))
        assert len(group) == 6
        assert REUSE not in scorer.fast_paths()
        assert card.used == before < card.peak


@pytest.mark.parametrize("job", ["certify", "defend", "search"])
def test_memory_does_not_grow_with_images_times_masks_times_classes(job):
    classes, count, masks = 21_000, 64, covering_set((12, 12), (1, 1), 3 if job == "search" else 6)
    torch.manual_seed(0)
    with StandIn() as card:
        model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes)).to(card.device)
        scorer = ViewScorer(model, techniques=Techniques(batch_size=64, reuse=False))
        images, labels = torch.randn(count, 3, 12, 12), np.zeros(count, int)
        if job == "search":
            search(scorer, images, labels, masks.boxes, lambda losses: grid_pair(losses, masks))
        elif job == "certify":
            DoubleMasking(masks.boxes).certify(scorer, images, labels)
        else:
            DoubleMasking(masks.boxes).predict(scorer, images)
    assert card.peak < 100 << 20 < 4 * count * 36 * classes


def test_a_finished_cell_leaves_nothing_on_the_card(here):
    plan = plan_of(models=[CNN], strategies=["greedy"])
    gc.disable()
    try:
        with StandIn() as card:
            replica = open_cell(plan, card.device)
            train(replica.cell, checkpoint_seconds=300)
            assert card.used == 0
            assert not replica.evaluations.evaluate(replica.cell.missing_steps(), iter(range(99)).__next__)
            assert card.used > 0
            replica.close()
            assert card.used == 0
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("own", "files", "variables", "megabytes"),
    [
        ("0::/job/step", {"job/memory.max": 400 << 20, "job/step/memory.max": "max"}, {}, 100),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 200 << 20}, {}, 50),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "80"}, 20),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "30"}, 30),
    ],
)
def test_a_replicas_memory_is_its_share_of_the_jobs(here, monkeypatch, own, files, variables, megabytes):
    """The replica has one of the job's four CPUs."""
    for name, text in (files | {"own": own}).items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(f"{text}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(resource_limits, "CGROUPS", here)
    monkeypatch.setattr(resource_limits, "OWN_CGROUPS", here / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(4)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert host_memory_share(torch.device("cpu")) == megabytes << 20
