"""Evaluations that name another `dataset`, and the evaluation `classify`."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import masksweep
from orchestrator.execute.chunk_board import ChunkNumbers, LocalBoard, chunks_taken
from orchestrator.report.contents import build_sections
from tests.helpers import command, plan_of, run_here, write_folders, write_image, write_sweep
from tests.standin import StandIn

CLASSES = ("ant", "bee", "cat", "dog", "eel", "fox", "sea lion")
OTHER = {"name": "other", "path": "other"}


@pytest.fixture
def own(here):
    """A sweep on seven classes, and another data set with two of them, spelled and so ordered differently."""
    write_folders("own", classes=CLASSES)
    for number, name in enumerate(["Sea_Lion"] * 5 + ["bee"] * 4):
        write_image(f"other/{name}/{number}.png", 100 + number)
    return {"datasets": [{"name": "own", "path": "own"}], "train": {"epochs": 1, "lr": 0.1}}


@pytest.mark.parametrize("card", [None, StandIn])
def test_classes_are_matched_by_name_and_the_metrics_are_the_plain_ones(own, card):
    evaluations = [{"kind": "classify", "dataset": [None, OTHER]}]
    if card:
        with card() as stand_in:
            run_here(**own, evaluations=evaluations, device=stand_in.device)
    else:
        run_here(**own, evaluations=evaluations)
    saved, files = masksweep.load_model("s"), sorted(Path("other").glob("*/*.png"))
    logits = saved.model(torch.stack([saved.transform(Image.open(file)) for file in files])).detach()
    labels = torch.tensor([6] * 5 + [1] * 4)
    found = masksweep.results("s").query("evaluation_dataset == 'other'")
    assert found.set_index("metric")["value"].to_dict() == pytest.approx(
        {
            "accuracy": (logits.argmax(1) == labels).float().mean().item(),
            "top5_accuracy": (logits.topk(5).indices == labels[:, None]).any(1).float().mean().item(),
            "loss": F.cross_entropy(logits, labels).item(),
        },
        rel=1e-4,
    )
    assert set(zip(found["title"], found["split"], found["n"], strict=True)) == {("classify/on other", "all", 9)}
    assert set(masksweep.rows("s").query("evaluation_dataset == 'other'")["class_name"]) == {"bee", "sea lion"}


def test_nothing_is_trained_again_and_the_report_and_the_saved_model_keep_the_two_apart(own):
    (before,) = run_here(**own).states
    certify = {"kind": "certify", "masks": 3}
    opened = run_here(**own, evaluations=[certify, certify | {"masks": [3, 6], "dataset": OTHER}])
    (after,) = opened.states
    assert {step: after.manifests[step] for step in before.manifests} == before.manifests
    tables = {table.name: table for section in build_sections({"s": opened}, True) for table in section.tables}
    assert [column[1] for column in tables["certify"].header[1::2]] == ["own", "other", "other"]
    assert "own (val split, 14 images) and other (no split, 9 images)" in tables["certify"].caption
    assert "Training is on own." in tables["certify"].caption
    assert "it has 2 of the model's 7 classes" in " ".join(tables["certify"].conditions)
    assert "14 images of own" in masksweep.load_model("s").config["certificate"][1]
    assert "9 images of other" in masksweep.load_model("s", evaluation="6x6").config["certificate"][1]


def test_the_same_images_are_the_same_step_under_any_name(own):
    again = {"name": "again", "path": "own"}
    (cell,) = plan_of(**own, evaluations=[{"kind": "classify", "dataset": [None, again]}]).cells
    assert cell.evaluations[0].id == cell.evaluations[1].id
    run_here(file="s.yaml")
    assert masksweep.results("s").groupby("metric")["value"].agg(["nunique", "count"]).values.tolist() == [[1, 2]] * 3


def test_numbered_classes_count_the_models_own_only_if_that_is_said(own):
    shutil.copytree("other/bee", "numbered/1")
    shutil.copytree("other/Sea_Lion", "numbered/6")
    numbered = {"name": "numbered", "path": "numbered"}
    refused = command("plan", write_sweep(**own, evaluations=[{"kind": "classify", "dataset": numbered}]))
    assert "If label 0 is ant, and so on in order, say so with class_order: numeric" in " ".join(refused.text.split())
    run_here(**own, evaluations=[{"kind": "classify", "dataset": [OTHER, numbered | {"class_order": "numeric"}]}])
    by_name, by_number = masksweep.results("s").query("metric == 'loss'")["value"]
    assert by_name == pytest.approx(by_number)


@pytest.mark.parametrize(
    ("spoil", "dataset", "message"),
    [
        (lambda: write_image("other/wolf/0.png", 200), OTHER, "the model has no class called wolf"),
        (lambda: shutil.copy("own/train/bee/0.png", "other/bee/seen.png"), OTHER, "copies of own's training images"),
        (list, OTHER | {"path": "nowhere"}, "does not exist"),
        (list, OTHER | {"name": "own"}, "'own' is already under datasets:"),
        (list, [OTHER, OTHER | {"limit": 4}], "another dataset is already called 'other'"),
        (list, OTHER | {"preprocess": {"crop": 1}}, "takes no preprocess:"),
        (list, OTHER | {"only_own_classes": True}, "only_own_classes cuts the head down"),
    ],
)
def test_a_dataset_that_would_mislead_is_refused(own, spoil, dataset, message):
    spoil()
    refused = command("plan", write_sweep(**own, evaluations=[{"kind": "classify", "dataset": dataset}]))
    assert refused.code == 2
    assert message in " ".join(refused.text.split())


@settings(derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_replicas_share_every_chunk_of_every_dataset_once(counts, random):
    board, done = LocalBoard(), []

    def replica():
        numbers = ChunkNumbers(chunks_taken(board, 0, sum(counts)).__next__, sum(counts))
        for dataset, count in enumerate(counts):
            yield from ((dataset, taken.number) for taken in numbers.next_run(count))

    working = [replica() for _ in range(3)]
    while working:
        one = random.choice(working)
        found = list(itertools.islice(one, 1))
        done += found
        if not found:
            working.remove(one)
    assert sorted(done) == [(dataset, number) for dataset, count in enumerate(counts) for number in range(count)]
