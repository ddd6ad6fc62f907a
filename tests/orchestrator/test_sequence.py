"""What `run` does, and in which order: the real command and step sequence, with one replica in this process."""

import os
from contextlib import closing

import mlflow
import pytest
import torch

import masksweep
from orchestrator.execute import step_sequence
from orchestrator.execute.chunk_board import LocalBoard
from orchestrator.execute.in_process import InProcessReplicas
from orchestrator.execute.messages import ReplicaSettings, Stage
from orchestrator.execute.step_sequence import StepSequence
from orchestrator.plan.packed_plan import InputsElsewhere
from orchestrator.plan.packer import pack
from orchestrator.run.planner_process import PlannerProcess
from orchestrator.run.store_setup import save_indexes
from orchestrator.scheduling.assignments import assignments_for
from orchestrator.store.outages import Patience
from orchestrator.store.selection import select_cell, steps_to_redo
from orchestrator.store.states import read_states
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from tests.helpers import TINY, command, plan_of, run_here, without_ray, write_sweep

BREAKS = """
import masksweep

@masksweep.register
class Breaks(masksweep.Occlusion):
    kind = "breaks"

    def occlude(self, chunk, repeat):
        if not __import__("os").path.exists("mended"):
            raise ValueError("not yet")
        return chunk.images, {}
"""


def written(here):
    return {path.parent.name: path.stat().st_mtime_ns for path in here.glob("results/steps/*/manifest.json")}


def test_a_sweep_is_extended_and_mirrored_without_training_again(here):
    with without_ray(mlflow=True):
        assert command("run", write_sweep()).code == 0
        before = written(here)
        assert "1 step to run" in command("run", write_sweep(evaluations=[{"kind": "certify", "masks": [3, 2]}])).text
        assert "0 steps to run" in command("run", "s.yaml").text
    assert before.items() < written(here).items()
    client = mlflow.MlflowClient(f"sqlite:///{here}/results/mlflow.db")
    (only,) = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    assert {"certify/5px/2x2/certified_accuracy", "certify/5px/3x3/certified_accuracy"} <= only.data.metrics.keys()


def test_one_evaluations_failure_spares_the_others_and_the_next_run_retries_it_alone(here):
    (here / "p.py").write_text(BREAKS)
    with without_ray():
        failed = command("run", write_sweep(plugins=["p.py"], evaluations=["breaks", {"kind": "certify", "masks": 2}]))
        assert failed.code == 1
        assert "breaks: ValueError: not yet" in failed.text
        assert len(before := written(here)) == 2
        (here / "mended").touch()
        mended = command("run", "s.yaml")
    assert mended.code == 0
    assert "1 step to run" in mended.text
    assert before.items() < written(here).items()
    assert not os.listdir("results/failures")


def test_an_edited_plug_in_redoes_its_own_steps(here):
    (here / "mended").touch()
    for text, steps in ((BREAKS, "3 steps"), (f"{BREAKS}# changed\n", "1 step")):
        (here / "p.py").write_text(text)
        with without_ray():
            sweep = write_sweep(plugins=["p.py"], evaluations=["breaks", {"kind": "certify", "masks": 2}])
            assert f"{steps} to run" in command("run", sweep).text


def test_a_failed_training_is_not_evaluated(here):
    (state,) = run_here(train={"lr": 1e30, "epochs": 3}).states
    assert list(state.failures) == [state.record.training]
    assert "nan" in state.cause
    assert not written(here)


@pytest.mark.parametrize(
    ("words", "redone"),
    [
        ("training,lr=1e-3", [0, 1]),
        ("training", [0, 1, 2, 3]),
        ("certify", [1, 3]),
        ("lr=0.1,certify", [3]),
    ],
)
def test_redo_runs_the_chosen_steps_and_no_others(here, words, redone):
    opened = run_here(train={"epochs": 1, "lr": [0.001, 0.1]})
    steps, before, rows = (
        [step for cell in opened.sweep.cells for step in cell.step_ids],
        written(here),
        masksweep.rows("s"),
    )
    with without_ray():
        assert command("run", "s.yaml", "--redo", words).code == 0
    assert [number for number, step in enumerate(steps) if written(here)[step] != before[step]] == redone
    assert masksweep.rows("s").equals(rows)


def test_cell_and_redo_take_the_same_words(here):
    models = [TINY, TINY | {"name": "Tiny", "image_size": 16}]
    plan = plan_of(models=models, strategies=["greedy_3x3"], seeds=[0, 1], train={"lr": [0.001, 0.1]})
    sweep = plan.sweep_map(store := Store("results"))
    states = read_states(store, sweep.cells)
    assert select_cell(states, "Tiny, lr=0.1, seed=1").record.label == "digits Tiny greedy_3x3 lr=0.1 seed=1"
    states, first = states[:4], sweep.cells[0]
    sweep.cells[:] = sweep.cells[:4]
    for words in ("lr=1e-3,seed=0", "Greedy-3x3, LR=0.0010, seed=0", "epochs=10,lr=0.001,seed=0", first.label):
        assert select_cell(states, words).record is first
        assert steps_to_redo(sweep, words) == set(first.step_ids)
    assert steps_to_redo(sweep, first.step_ids[1][:8]) == {first.step_ids[1]}
    for words in ("lr=1e3", "lr=snan", "", ",", "rand"):
        with pytest.raises(masksweep.InputError, match="matches no step"):
            steps_to_redo(sweep, words)


def test_a_step_that_two_sweeps_need_is_run_by_one_while_the_other_waits(here, monkeypatch):
    monkeypatch.setattr(step_sequence, "CLAIM_SECONDS", 0)
    save_indexes(store := Store("results"), plan := pack(plan_of(), store))
    (assignment,) = assignments_for(plan, read_states(store, plan.sweep.cells), set())
    first, second = (
        StepSequence(
            assignment,
            store,
            InProcessReplicas(ReplicaSettings(store.files.location), torch.device("cpu")),
            LocalBoard(),
        )
        for _ in range(2)
    )
    working, waiting = first.run(), second.run()
    while first.progress.stage != Stage.TRAINING:
        next(working)
    next(waiting)
    assert second.progress.stage == Stage.WAITING
    assert f"process {os.getpid()}" in second.progress.waiting_for
    list(working)
    before = written(here)
    assert Stage.TRAINING not in [second.progress.stage for _ in waiting]
    assert len(before) == 2
    assert written(here) == before
    assert not store.files.names("claims")


def test_redo_takes_only_whole_names(here):
    sweep = plan_of(strategies=["rand", {"name": "rand long", "kind": "cutout"}]).sweep_map(Store("results"))
    assert [steps_to_redo(sweep, name) for name in ("rand", "rand long")] == [set(c.step_ids) for c in sweep.cells]


@pytest.mark.heavy
def test_a_plan_left_to_a_worker_takes_the_launchers_code_along(here):
    (here / "p.py").write_text(BREAKS)
    (here / "signal.py").write_text("raise SystemExit('shadowed')")
    sweep = write_sweep(plugins=["p.py"], datasets=[{"name": "far", "path": "elsewhere"}], evaluations=["breaks"])
    with closing(PlannerProcess(Document.read(sweep), "results", may_be_elsewhere=True)) as planner:
        with pytest.raises(InputsElsewhere) as raised:
            planner.plan(Patience())
    assert raised.value.document.plugins == {"p.py": BREAKS}
