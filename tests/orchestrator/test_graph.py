"""Trainings that start from a shared unmasked phase or from an earlier sweep's cell, and their validation."""

import json
from pathlib import Path

import pytest

import masksweep
from orchestrator.store import layout
from tasks.evaluations.validation import Validator, validation_rows
from tasks.training.loop import Training
from tests.helpers import CNN, TINY, WINDOWED, command, plan_of, run_here, write_sweep

TRAIN = {"unmasked_epochs": 2, "epochs": 1, "batch_size": 16, "optimizer": "adamw"}
HELD = [{"name": "digits", "limit": {"train": 16, "eval": 8}, "holdout": "10%"}]
DROPOUT = TINY | {"args": TINY["args"] | {"drop_rate": 0.2}}


@pytest.fixture
def phases(monkeypatch):
    """A list that gains the phase of every optimiser step as it is taken."""
    taken, step = [], Training._step
    monkeypatch.setattr(Training, "_step", lambda self, *args: taken.append(args[0].name) or step(self, *args))
    return taken


def curve_of(opened, state):
    return opened.store.table(state.training, layout.CURVES).to_pandas()


def test_the_unmasked_phase_runs_once_and_every_training_ends_as_it_would_alone(here, phases, monkeypatch):
    sweep = {"models": [DROPOUT, CNN], "strategies": ["plain", "recall", "greedy_3x3"]}
    sweep["train"] = TRAIN | {"search": ["live", "frozen"], "ema": 0.5}
    shared = run_here(**sweep)
    assert phases.count("unmasked") == 2 * 4
    assert len(shared.states) == 10
    monkeypatch.setattr("orchestrator.execute.training._StoreHooks.load_unmasked", lambda self: None)
    alone = run_here(location="alone", **sweep)
    for one, other in zip(shared.states, alone.states, strict=True):
        assert one.record.step_ids == other.record.step_ids
        assert one.training.weights == other.training.weights
        assert curve_of(shared, one)["loss"].equals(curve_of(alone, other)["loss"])


def test_only_what_bears_on_the_unmasked_phase_enters_its_id(here):
    def unmasked(seeds=0, **train):
        return plan_of(seeds=seeds, train=TRAIN | {"unmasked_lr": 0.01} | train).cells[0].training.unmasked.id

    same = [{"lr": 0.5}, {"epochs": 7}, {"ema": 0.9}, {"fill": "black"}, {"patch": "3px"}, {"momentum": 0}]
    assert {unmasked(**change) for change in [*same, {"lr": 0.01, "unmasked_lr": None}]} == {unmasked()}
    other = {"unmasked_lr": 0.1, "unmasked_epochs": 3, "batch_size": 8, "optimizer": "sgd", "weight_decay": 0.1}
    other |= {"schedule": "cosine", "precision": "mixed", "augment": "flip", "warmup_epochs": 0.5, "seeds": 1}
    other |= {"label_smoothing": 0.1, "layer_decay": 0.5, "clip_grad": 1, "freeze": "backbone", "step_epochs": 1}
    other |= {"fill": "drop"}
    assert len({unmasked(), *(unmasked(**{key: value}) for key, value in other.items())}) == len(other) + 1


def test_the_unmasked_step_is_kept_by_prune_and_redone_when_asked_or_damaged(here, phases):
    assert (
        "from a shared unmasked phase" in command("plan", write_sweep(train=TRAIN, strategies=["rand", "plain"])).text
    )
    (state,) = run_here(train=TRAIN).states
    assert "unmasked" not in command("prune", "--yes").text
    run_here(train=TRAIN, strategies=["cutout"])
    assert phases.count("unmasked") == 4
    Path("results", layout.step_file(state.record.unmasked, layout.WEIGHTS)).write_text("torn")
    assert run_here(train=TRAIN, strategies=["plain"]).states[0].status == "done"
    assert phases.count("unmasked") == 8
    run_here(train=TRAIN, redo=["training"])
    assert phases.count("unmasked") == 12


@pytest.mark.parametrize("model", [DROPOUT, CNN, WINDOWED])
def test_validation_logs_each_epoch_and_changes_no_weight(here, monkeypatch, model):
    sweep = {"datasets": HELD, "models": [model], "train": TRAIN | {"ema": 0.5, "epochs": 2, "lr": 0.01}}
    sweep |= {"strategies": ["cutout"], "evaluations": [{"kind": "certify", "masks": 6 if model is WINDOWED else 3}]}
    curve = curve_of(opened := run_here(**sweep), opened.states[0])
    final = masksweep.results("s.yaml").set_index("metric")
    assert len(curve) == 4
    assert curve[["lr", "clean_accuracy", "certified_accuracy"]].notna().all(axis=None)
    last = curve.iloc[-1]
    assert (last["certified_by"], last["lr"]) == (final["title"].iloc[0], 0.01)
    assert last["clean_accuracy"] == final["value"]["undefended_accuracy"]
    assert last["certified_accuracy"] == final["value"]["certified_accuracy"]
    monkeypatch.setattr(Validator, "measure", lambda *args: 1 / 0)
    assert run_here(location="unvalidated", **sweep).states[0].training.weights == opened.states[0].training.weights


def test_validation_takes_a_fixed_part_of_a_large_holdout():
    assert list(validation_rows(3)) == [0, 1, 2]
    assert len(set(validation_rows(257))) == 256
    assert list(validation_rows(5000)[[0, -1]]) == [0, 4999]


def again(cell="rand,seed=0", sweep="first", **more):
    """Return the `models` setting of a sweep that starts from the weights of an earlier sweep's cell."""
    return [{"name": "again", "weights": {"sweep": sweep, "cell": cell}} | more]


@pytest.mark.parametrize("model", [CNN, WINDOWED])
def test_a_model_starts_from_an_earlier_cell_and_records_it(here, model):
    certify = [{"kind": "certify", "masks": 6}]
    model = model | {"preprocess": {"mean": 0.3, "interpolation": "nearest"}}
    first = run_here(name="first", models=[model], strategies=["cutout"], seeds=[0, 1], evaluations=certify)
    second = run_here(models=again("cutout,seed=1"), strategies=["pretrained", "plain"], evaluations=certify)
    parent, facts = first.states[1], second.states[0].record.facts
    assert (facts["parent"], facts["parent_id"]) == (f"first: {parent.record.label}", parent.record.training)
    assert all(facts[key] == parent.record.facts[key] for key in ("arch", "mean", "image_size", "interpolation"))
    rows = [
        opened.store.table(state.manifests[state.record.step_ids[-1]], layout.ROWS)
        for opened, state in ((first, parent), (second, second.states[0]))
    ]
    assert rows[0].equals(rows[1])
    assert second.states[1].training.identity["model"]["weights"] == parent.training.weights
    run_here(name="first", models=[model], strategies=["cutout"], seeds=0, evaluations=certify)
    command("prune", "--yes")
    assert second.store.manifest(parent.record.training)
    assert not second.store.manifest(parent.record.step_ids[-1])


def test_a_parent_that_cannot_be_used_is_named(here):
    run_here(
        name="first", strategies=["rand", "pretrained"], seeds=[0, 1], train={"epochs": 1, "lr": 1e30, "batch_size": 4}
    )
    for models, message in [
        (again(), "has not finished training"),
        (again("rand"), "fits 2 cells"),
        (again("pretrained,seed=0"), "trains nothing"),
        (again(sweep="frist"), "Did you mean 'first'"),
        (again(sweep="s"), "a cell of its own sweep"),
        ([{"name": "again", "weights": {"sweeps": "first"}}], "Did you mean 'sweep'"),
    ]:
        refused = command("plan", write_sweep(models=models))
        assert refused.code == 2
        assert message in refused.text
        assert "s.yaml:" in refused.text


def test_status_lists_an_unrun_sweep_as_waiting_and_writes_nothing(here):
    shown = command("status", write_sweep(strategies=["rand", "plain"]))
    assert shown.code == 0
    assert "2 cells: 2 waiting" in shown.text
    assert "has not been run" in shown.text
    assert "1 cell: 1 waiting" in command("status", write_sweep(datasets=[{"name": "far", "path": "away"}])).text
    assert not Path("results").exists()


def test_a_long_sweep_ends_with_a_digest(here, capsys):
    run_here(strategies=["pretrained"], seeds=list(range(13)), evaluations=[{"kind": "certify", "masks": [1, 2]}])
    ending = capsys.readouterr().out.partition("[13/13]")[2]
    assert len(ending.splitlines()) < 12
    assert "13 cells: 13 done" in ending
    assert "highest in" in ending
    assert len(json.loads(Path("results/sweeps/s/sweep.json").read_text())["cells"]) == 13
