"""Hyperparameter tuning, from a study on the holdout to the winners' certificates."""

import math
import shutil
import signal
from pathlib import Path
from unittest import mock

import mlflow
import pandas as pd
import pytest

import masksweep
from orchestrator.execute.chunk_board import LocalBoard
from tasks.data.folders import FolderSource
from tasks.training.loop import Training
from tests.helpers import CNN, TINY, command, plan_of, run_here, without_ray, write_folders, write_sweep
from tests.processes import launch, run

# The score is the size of the head's weights, so that weight decays have a known order.
SIZE = """
import masksweep, numpy as np
from tasks.evaluations.declarations import Declarations, Metric

@masksweep.register
class Size(masksweep.Evaluation):
    kind = "size"

    @classmethod
    def declarations(cls):
        return Declarations(metrics={"size": Metric(better="lower")})

    def run(self, chunk, prepared):
        return masksweep.Outcome({"size": np.full(len(chunk), float(chunk.loaded.model.head.weight.norm()))})

    def metrics(self, rows):
        return {"size": rows["size"]}
"""
DATA = [{"name": "digits", "limit": {"train": 16, "eval": 8}, "holdout": "10%"}]
SMALLEST = TINY | {"image_size": 16, "args": TINY["args"] | {"depth": 1}}
DECAYS = [10 * (n + 1) for n in range(16)]  # with a rate of 0.001, each shrinks the weights faster than the last


def searching(train=(), tune=(), **changes):
    """Return the settings of a study of four weight decays, of which the largest wins, and write its plug-in."""
    Path("size.py").write_text(SIZE)
    train = {"epochs": 3, "batch_size": 16, "momentum": 0, "weight_decay": DECAYS[:4]} | dict(train)
    tune = {"by": "size"} | dict(tune)
    return {"datasets": DATA, "models": [SMALLEST], "plugins": ["size.py"], "train": train, "tune": tune} | changes


def candidates(opened):
    return [state for state in opened.states if state.record.candidate]


def winners(opened):
    return [state for state in opened.states if not state.record.candidate]


@pytest.fixture
def trained(monkeypatch):
    """A list that gains the recipe of every optimiser step as it is taken."""
    taken, step = [], Training._step
    monkeypatch.setattr(Training, "_step", lambda self, *args: taken.append(self.recipe) or step(self, *args))
    return taken


def test_asha_finds_the_grids_winner_in_under_half_of_its_epochs(here, trained, capsys):
    opened = run_here(**searching({"epochs": 9, "weight_decay": DECAYS}))
    assert [state.record.train["weight_decay"] for state in winners(opened)] == [160]
    assert len(trained) <= 16 * 9 / 2
    assert f"{len(trained)} of 144" in capsys.readouterr().out
    stopped = [state for state in candidates(opened) if state.status == "stopped"]
    assert {state.record.stop.epochs for state in stopped} <= {1, 3}
    assert not list(Path("results/work").iterdir())
    assert "it lagged after epoch 1" in command("status", "s.yaml").text
    table = masksweep.results("s.yaml")
    assert (table["status"] == "stopped").sum() == len(stopped)
    assert set(table["split"]) == {"holdout", "test"}
    assert set(table[table["selected"] == True]["train_weight_decay"]) == {160}  # noqa: E712
    assert set(table[table["split"] == "test"]["title"]) == {"certify/5px/3x3"}


def test_winners_get_the_other_seeds_and_the_test_split_with_the_weights_of_a_plain_sweep(here, trained):
    opened = run_here(**searching(tune={"scheduler": "none"}, strategies=["plain", "rand", "pretrained"], seeds=[3, 4]))
    assert len(trained) == 2 * (4 + 1) * 3
    assert all(state.status == "done" for state in opened.states)
    assert [state.record.label for state in winners(opened)][1:5] == [
        "digits tiny plain weight_decay=40.0 seed=4",
        "digits tiny rand weight_decay=40.0 seed=3",
        "digits tiny rand weight_decay=40.0 seed=4",
        "digits tiny pretrained seed=3",
    ]
    by_hand = plan_of(**searching({"weight_decay": 40}, seeds=4, name="other") | {"tune": None}).cells[0]
    assert by_hand.training.id == winners(opened)[3].record.training
    rows = masksweep.rows("s", "certify")
    plain = run_here(file=write_sweep(file="test.yaml", datasets=[{"name": "digits", "limit": 8}]))
    assert set(rows["image"]) == set(masksweep.rows(plain.sweep.name)["image"])
    assert rows["training_id"].nunique() == 4
    assert masksweep.load_model("s", "rand,seed=3") is not None
    assert command("report", "s").code == 0
    tables = Path("results/sweeps/s/report/tables")
    assert list(pd.read_csv(tables / "search-winners.csv")["winner"]) == ["weight_decay=40.0"] * 2
    assert len(pd.read_csv(tables / "search-candidates.csv")) == 8
    assert not list(tables.glob("size*"))
    tests = pd.read_csv(tables / "certify-paired-tests.csv")
    assert {*tests["best"], *tests["against"]} == {"plain", "rand", "pretrained"}


def test_the_test_split_is_not_read_before_the_winners_are_chosen(here, monkeypatch, trained):
    write_folders("data", each=5)
    steps_before_reading = []
    for name in ("index", "read", "image_digests"):
        method = getattr(FolderSource, name)

        def spy(self, split, *args, original=method):
            steps_before_reading.extend([len(trained)] * (split == "val"))
            return original(self, split, *args)

        monkeypatch.setattr(FolderSource, name, spy)
    sweep = searching(datasets=[{"name": "d", "path": "data", "holdout": "20%", "split": "val"}])
    assert "later" in command("plan", write_sweep(**sweep)).text
    assert not steps_before_reading
    assert all(state.is_over for state in run_here(**sweep).states)
    assert set(steps_before_reading) == {len(trained)}


@pytest.mark.parametrize("values", [DECAYS, {"loguniform": [10, 160]}])
def test_a_finished_search_reruns_nothing_and_more_trials_add_only_the_new(here, trained, values):
    before = candidates(run_here(**searching({"weight_decay": values}, {"trials": 2})))
    trained.clear()
    assert len(before) == 2
    assert candidates(run_here(file="s.yaml")) == before
    assert not trained
    after = candidates(run_here(file="s.yaml", overrides=["tune.trials=4"]))
    assert [state.record.label for state in after[:2]] == [state.record.label for state in before]
    assert {recipe.weight_decay for recipe in trained} == {state.record.train["weight_decay"] for state in after[2:]}
    assert len({state.record.training for state in after}) == 4
    trained.clear()
    assert all(state.is_over for state in run_here(file="s.yaml").states)
    assert not trained
    run_here(file="s.yaml", redo=["training"])
    assert {recipe.weight_decay for recipe in trained} == {state.record.train["weight_decay"] for state in before}


def test_a_candidate_that_diverges_is_stopped_and_the_rest_go_on(here):
    opened = run_here(**searching({"weight_decay": 1, "lr": [1e30, 0.01]}, {"scheduler": "none"}))
    assert sorted(state.status for state in opened.states) == ["done", "done", "stopped"]
    assert winners(opened)[0].record.train["lr"] == 0.01
    assert not Path("results/failures").exists()
    with without_ray():
        ended = command("run", "s.yaml", "train.lr=[1e30,1e31]")
    assert ended.code == 1
    assert "every candidate of digits tiny rand diverged" in ended.text


def test_a_stopped_candidate_goes_on_if_all_that_beat_it_have_diverged(here, monkeypatch):
    step, first = Training._step, []

    def the_first_diverges_late(self, *args):
        first.append(self.recipe.weight_decay)
        totals = step(self, *args)
        return totals._replace(loss=math.nan) if self.recipe.weight_decay == first[0] and self.state.step else totals

    monkeypatch.setattr(Training, "_step", the_first_diverges_late)
    monkeypatch.setattr("orchestrator.tuning.study.asha_continues", lambda search, scores: len(scores) == 1)
    (winner,) = winners(run_here(**searching()))
    assert winner.status == "done"
    assert winner.record.train["weight_decay"] == max(set(DECAYS[:4]) - {first[0]})


def test_a_failed_candidate_holds_the_winners_back_until_it_has_been_retried(here, monkeypatch):
    with monkeypatch.context() as patch, without_ray():
        step = Training._step
        patch.setattr(Training, "_step", lambda self, *args: 1 / (self.recipe.weight_decay - 40) and step(self, *args))
        assert command("run", write_sweep(**searching())).code == 1
    assert set(masksweep.results("s.yaml")["split"]) == {"holdout"}
    assert winners(run_here(file="s.yaml"))[0].record.train["weight_decay"] == 40


def test_the_order_of_the_keys_under_train_changes_no_candidate(here):
    axes = {"lr": [0.1, 0.01, 0.001], "weight_decay": [0, 0.05]}
    one, other = (plan_of(**searching() | {"train": dict(order(axes.items()))}) for order in (list, reversed))
    assert [(c.candidate, c.training.id) for c in one.cells] == [(c.candidate, c.training.id) for c in other.cells]


@pytest.mark.parametrize("fills", [["drop", "mean"], ["mean", "drop"]])
def test_a_choice_that_does_not_apply_is_no_candidate(here, fills):
    sweep = searching({"weight_decay": 0, "fill": fills, "epochs": 1}, models=[CNN]) | {"tune": {}}
    assert [cell.training.recipe.fill for cell in plan_of(**sweep).cells] == ["mean"] * 2


def test_a_test_split_that_cannot_be_read_loses_nothing_and_a_past_failure_is_forgotten(here, monkeypatch, trained):
    with monkeypatch.context() as patch, without_ray():
        patch.setattr("orchestrator.plan.inputs.with_test_split", mock.Mock(side_effect=OSError("no such mount")))
        ended = command("run", write_sweep(**searching()))
    assert ended.code == 1
    assert "no such mount" in ended.text
    trained.clear()
    (winner,) = winners(opened := run_here(file="s.yaml"))
    assert winner.status == "done"
    assert not trained
    opened.store.forget(step := winner.record.step_ids[-1])
    opened.store.fail(step, "long ago", {})
    # Only with several replicas does a cell look in the store for its helpers' failures, and so meet the old one.
    board = LocalBoard(contested=True)
    assert winners(run_here(file="s.yaml", overrides=["train.weight_decay=[5,40]"], board=board))[0].status == "done"


def test_a_damaged_log_is_named_and_loses_no_finished_step(here, trained):
    run_here(**searching())
    (log,) = Path("results/sweeps/s/search").iterdir()
    log.write_text("{")
    assert f"{log.name} is damaged. Delete it" in command("plan", "s.yaml").text
    shutil.rmtree(log.parent)
    trained.clear()
    assert winners(run_here(file="s.yaml"))[0].status == "done"
    assert 40 not in {r.weight_decay for r in trained}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tune": None, "train": {"lr": {"uniform": [0, 1]}}}, "lr is a range, which needs tune"),
        ({"train": {"lr": {"uniform": [0, 1]}}}, "needs a number of candidates"),
        ({"train": {"lr": {"log": [0.1, 1]}}}, "write a range as lr: {loguniform"),
        ({"train": {"lr": {"loguniform": [0, 1]}}}, "cannot reach 0"),
        ({"train": {"lr": {"uniform": [1, 0.1]}}}, "the lower first"),
        ({"train": {"optimizer": {"uniform": [0, 1]}}}, "not a setting that can be a range"),
        ({"train": {"warmup_epochs": {"uniform": [0, 10]}}, "tune": {"trials": 2}}, "must be below epochs"),
        ({"train": {"lr": 0.1}}, "nothing to tune"),
        ({"datasets": ["digits"]}, "Write {name: digits, holdout: 10%}"),
        ({"datasets": [DATA[0] | {"split": "train"}]}, "which they are trained on"),
        ({"tune": {"trails": 2}}, "Did you mean 'trials'"),
        ({"tune": {"trials": 10**6}}, "less than or equal to 1000"),
        ({"tune": {"by": {"kind": "certify", "masks": [3, 6]}}}, "by must be one evaluation"),
        ({"tune": {"by": {"kind": "certify", "metric": "certifed_accuracy"}}}, "Did you mean 'certified_accuracy'"),
        ({"tune": {"by": {"kind": "certify", "fill": "drop"}}, "models": [TINY, CNN]}, "by cannot score cnn"),
        ({"evaluations": [{"kind": "certify", "patch": "99px"}]}, "certify of tiny on digits"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_begins(here, changes, message):
    refused = command("plan", write_sweep(**searching() | changes))
    assert refused.code == 2
    assert message in refused.text
    assert refused.text.startswith("Error: s.yaml:")


def test_a_range_with_fewer_values_than_trials_ends(here):
    opened = run_here(**searching({"weight_decay": 1, "epochs": {"uniform": [1, 2]}}, {"trials": 4}))
    assert len(candidates(opened)) == 2
    assert all(state.is_over for state in opened.states)


@pytest.mark.heavy
def test_a_search_whose_launcher_is_killed_repeats_no_finished_candidate(here):
    sweep = write_sweep(**searching({"weight_decay": {"uniform": [10, 160]}, "unmasked_epochs": 1}, {"trials": 8}))
    with launch("run", sweep) as launched:
        launched.until(lambda: "[4/" in launched.text)
        launched.process.send_signal(signal.SIGKILL)
        launched.process.wait()
        ended = [line.split("] ")[1].split(":")[0] for line in launched.text.splitlines() if line.startswith("[")]
    manifests = {path: path.stat().st_mtime_ns for path in Path("results/steps").glob("*/manifest.json")}
    text = run("run", sweep)
    assert 4 <= len(ended) < 8
    assert not any(f"{label}:" in text for label in ended)
    assert manifests == {path: path.stat().st_mtime_ns for path in manifests}
    table = masksweep.results(sweep)
    assert table["training_id"].nunique() == 8
    assert "stopped" in set(table["status"])
    assert set(table[table["split"] == "test"]["train_weight_decay"]) == {table["train_weight_decay"].max()}
    client = mlflow.MlflowClient(f"sqlite:///{here}/results/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    (search,) = [mirrored for mirrored in runs if "masksweep.cell" not in mirrored.data.tags]
    runs.remove(search)
    assert [mirrored.data.tags.get("mlflow.parentRunId") for mirrored in runs].count(search.info.run_id) == 8
    assert search.info.status == "FINISHED"
    assert "weight_decay" in search.data.tags["masksweep.winner"]
    assert {mirrored.info.status for mirrored in runs} == {"FINISHED"}
    assert len(runs) == 9
    assert {"stopped", "winner"} <= {mirrored.data.tags["masksweep.search"] for mirrored in runs}
    assert all(
        {"train/lr", "holdout/score", "holdout/certified_accuracy"} <= mirrored.data.metrics.keys() for mirrored in runs
    )
