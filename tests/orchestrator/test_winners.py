"""Which candidate of a study wins: never a constant model, and never just the first of equals."""

import json
from pathlib import Path

import pytest

import masksweep
from orchestrator.execute.messages import RungReport
from orchestrator.plan.steps import Plan
from orchestrator.store.steps import Store
from orchestrator.tuning.study import Study
from tasks.core.values import Merit
from tests.helpers import CNN, TINY, command, plan_of, run_here, without_ray, write_sweep

# An evaluation whose answers follow from the weight decay, so that even a short training has a known quality.
SCRIPTED = """
import masksweep, numpy as np

@masksweep.register
class Scripted(masksweep.Evaluation):
    kind = "scripted"

    def run(self, chunk, prepared):
        size = float(chunk.loaded.model.norm.weight.mean())  # 1 at first, and a large decay shrinks it
        wrong = (chunk.labels + 1) % 10
        return masksweep.Outcome({"prediction": np.full(len(chunk), 3) if size > 0.99 else wrong})
"""
SCRIPTED_SEARCH = {
    "datasets": [{"name": "digits", "limit": {"train": 16, "eval": 20}, "holdout": "10%"}],
    "plugins": ["scripted.py"],
    "train": {"epochs": 2, "batch_size": 16, "momentum": 0, "weight_decay": [100, 2]},
    "tune": {"by": "scripted"},
}
# At a huge learning rate this network ends up constant, whereas a tiny ViT does so only on some seeds and CPUs.
NARROW = """
from torch import nn

def net(num_classes):
    hidden = [nn.Linear(3 * 32 * 32, 32), nn.ReLU(), nn.Linear(32, 8), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, num_classes))
"""


@pytest.fixture
def scripted(here):
    """The settings of a study whose first candidate is constant and scores 10%. The second varies, and scores 0."""
    Path("scripted.py").write_text(SCRIPTED)
    return SCRIPTED_SEARCH


def winning(opened, setting):
    """Return each winner's value of one hyperparameter."""
    return [state.record.train[setting] for state in opened.states if state.manifests and not state.record.candidate]


def test_a_model_that_certifies_one_class_loses_to_one_that_certifies_less(here):
    data = [{"name": "digits", "holdout": "10%", "limit": {"train": 400, "eval": 40}}]
    train = {"unmasked_epochs": 4, "unmasked_lr": 0.001, "epochs": 1, "batch_size": 8, "optimizer": "adamw"}
    Path("narrow.py").write_text(NARROW)
    models = [CNN | {"arch": "narrow:net"}]
    opened = run_here(datasets=data, models=models, patch="12px", train=train | {"lr": [1e-4, 3]}, tune={})
    scores = {s.record.train["lr"]: s.metric("certified_accuracy") for s in opened.states if s.record.candidate}
    assert scores[3] > scores[1e-4]
    assert winning(opened, "lr") == [1e-4]


def test_a_constant_model_leads_no_rung_and_does_not_win(scripted):
    opened = run_here(**scripted)
    assert [state.record.train["weight_decay"] for state in opened.states[:2]] == [2, 100]
    assert winning(opened, "weight_decay") == [100]
    assert "it gives one class to 100% of the other classes' images" in command("status", "s").text


def test_a_search_of_constant_models_fails_and_says_why(scripted):
    sweep = write_sweep(**scripted | {"train": scripted["train"] | {"weight_decay": [0, 0.001]}})
    with without_ray():
        runs = [command("run", sweep) for _ in range(2)]
    assert [run.code for run in runs] == [1, 1]
    assert all("no candidate of digits tiny rand can win" in run.text for run in runs)
    assert set(masksweep.results("s")["split"]) == {"holdout"}


def test_an_older_logs_stop_behind_a_constant_model_is_undone_and_no_step_is_redone(scripted):
    first = run_here(**scripted)
    good = first.states[1].record
    for step in {*good.step_ids, *first.states[2].record.step_ids}:
        first.store.forget(step)
    (path,) = Path("results/sweeps/s/search").iterdir()
    scores = [{"candidate": 1, "epoch": 1, "score": 0.1}, {"candidate": 2, "epoch": 1, "score": 0.0}]
    path.write_text(json.dumps({"scores": scores, "stops": {"2": {"epochs": 1, "curve": []}}}))
    manifests = {path: path.stat().st_mtime_ns for path in Path("results/steps").glob("*/manifest.json")}
    assert [cell.candidate.stop for cell in plan_of(**scripted).cells[:2]] == [None, None]
    assert winning(run_here(**scripted), "weight_decay") == [100]
    assert manifests == {path: path.stat().st_mtime_ns for path in manifests}


def search_plan(**changes) -> Plan:
    """Plan a study of four learning rates."""
    data = [{"name": "digits", "limit": 16, "holdout": "10%"}]
    return plan_of(**{"datasets": data, "train": {"epochs": 3, "lr": [0.1, 0.2, 0.3, 0.4]}, "tune": {}} | changes)


@pytest.mark.parametrize(
    ("ranks", "decisions"),
    [
        ([[], [0.0, 0.1], [], [0.0, 0.2]], [True, True, False, True]),
        ([[0.0, 0.5], [0.0, 0.1], [0.0, 0.6], [0.01, 0.0]], [True, False, True, True]),
        ([[], [], [], []], [True] * 4),
    ],
)
def test_a_rung_goes_by_merit_whatever_the_scores(here, ranks, decisions):
    sweep = search_plan().sweep_map(store := Store("results"))
    rungs = [RungReport(1, 0.0 if rank else 0.1, [], Merit(rank=rank, flaw="")) for rank in ranks]
    for cell, rung, continues in zip(sweep.cells, rungs, decisions, strict=False):
        study = Study.of(cell.candidate, sweep, store)
        assert study.report_rung(cell.candidate.number, rung) == continues


def test_optuna_is_not_drawn_to_constant_models(scripted):
    train = scripted["train"] | {"epochs": 1, "weight_decay": {"loguniform": [0.01, 100]}}
    opened = run_here(**scripted | {"train": train, "tune": {"by": "scripted", "trials": 7}})
    assert sum(state.record.candidate.is_barred for state in opened.states[:6]) == 5
    assert not opened.states[6].record.candidate.is_barred


@pytest.mark.parametrize(
    ("evaluations", "by"),
    [
        ([{"kind": "certify", "masks": 6, "precision": "mixed", "exhaustive": True}], "certify/5px/3x3"),
        ([{"kind": "certify", "patch": "8px"}], "certify/8px/3x3"),
        ([{"kind": "certify", "masks": 4, "patches": 2}], "certify/5px/4x4/patches 2"),
        ([{"kind": "certify", "fill": "drop"}], "certify/5px/3x3/fill drop"),
        ([{"kind": "smooth", "band": 4, "stride": 2}], "smooth/5px/band 4/stride 2"),
        ([{"kind": "detect", "masks": 3, "threshold": 0.6}], "detect/5px/3x3/rule minority_reports/threshold 0.6"),
        ([{"kind": "attack", "defence": "smooth", "band": 4}], "smooth/5px/band 4/stride 1"),
        (["patch_drop", {"kind": "smooth", "band": 4}], "smooth/5px/band 4/stride 1"),
        (["attention", {"kind": "patch_drop", "grid": 4}], "patch_drop/50%/4x4"),
        (["attention"], "certify/5px/3x3"),
    ],
)
def test_the_default_by_follows_the_evaluations(here, evaluations, by):
    assert search_plan(evaluations=evaluations).cells[0].evaluations[0].title == by


def test_each_model_is_tuned_on_an_evaluation_that_applies_to_it(here):
    plan = search_plan(models=[TINY, CNN], evaluations=[{"kind": "certify", "fill": ["drop", "black"]}])
    fills = {cell.names["model"]: cell.evaluations[0].evaluation.fill for cell in plan.cells if cell.candidate}
    assert fills == {"tiny": "drop", "cnn": "black"}


def test_a_plain_certify_sweep_keeps_the_key_of_its_search(here):
    explicit = {"by": {"kind": "certify", "masks": 3}}
    assert search_plan(evaluations=["certify"]).studies == search_plan(tune=explicit).studies
