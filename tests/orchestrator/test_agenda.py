"""What a free place is given: no cell that would wait, and at the end the chunks of another."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

import masksweep
from benchmarks.scheduling import chunks_begun, first_helper, sleeping_sweep
from orchestrator.console import progress as bars
from orchestrator.console.terminal import Terminal
from orchestrator.execute.board import LocalBoard
from orchestrator.execute.evaluation import CellEvaluations
from orchestrator.execute.in_process import InProcess
from orchestrator.execute.messages import ReplicaSettings, Stage, TrialProgress
from orchestrator.execute.sequence import StepSequence
from orchestrator.plan.packing import Packer
from orchestrator.run import helping
from orchestrator.run.agenda import Agenda
from orchestrator.run.following import Follower
from orchestrator.run.preparing import save_indexes
from orchestrator.store import layout
from orchestrator.store.states import read_states
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from tasks.scoring.audit import AuditFailed
from tests.helpers import run_here, write_sweep
from tests.processes import launch

LONG = [{"name": "digits", "limit": {"train": 16, "eval": 32}}]


class Places:
    """An agenda whose assignments are each run by a replica in this process, as far as a test wants."""

    def __init__(self, **sweep):
        self.store, self.board = Store("results"), LocalBoard(contested=True)
        replan = Packer(Document.read(write_sweep(**sweep)), self.store, print, False).packed
        save_indexes(self.store, plan := replan())
        follower = Follower(self.store, mock.Mock(), mock.Mock(), Terminal())
        self.agenda = Agenda(plan, read_states(self.store, plan.sweep.cells), replan, self.store, follower)

    def begin(self):
        if (assignment := self.agenda.take(place_is_free=True)) is None:
            return None
        replicas = InProcess(ReplicaSettings(self.store.files.location), torch.device("cpu"))
        sequence = StepSequence(assignment, self.store, replicas, self.board)
        sequence.steps = sequence.run()
        return sequence

    def advance(self, sequence, until=lambda progress: False):
        for _ in sequence.steps:
            self.agenda.progress(sequence.assignment.number, sequence.progress)
            if until(sequence.progress):
                return
        self.agenda.progress(sequence.assignment.number, sequence.progress)
        self.agenda.finished(sequence.assignment.number, None)

    def with_a_helper(self):
        """The longer of two cells has just opened its chunks, and the place of the other has come to help."""
        owner, short = self.begin(), self.begin()
        self.advance(short)
        assert self.begin() is None
        self.advance(owner, lambda progress: progress.open_steps)
        assert self.agenda.take(place_is_free=False) is None
        return owner, self.begin()


def test_parents_go_first_and_their_followers_hold_no_place_meanwhile(here):
    strategies = [
        {"name": "long", "kind": "rand", "train": {"unmasked_epochs": 0, "epochs": 99}},
        "plain",
        "greedy_3x3",
    ]
    places = Places(strategies=strategies, train={"unmasked_epochs": 1, "epochs": 1})
    leader, long = places.begin(), places.begin()
    assert [one.assignment.settings["strategy"] for one in (leader, long)] == ["greedy_3x3", "long"]
    assert leader.assignment.settings["train_lr"] == 0.001 and places.begin() is None
    places.advance(leader, lambda progress: progress.stage == Stage.EVALUATING)
    assert places.begin().assignment.settings["strategy"] == "plain" and not places.agenda.is_over()


def test_candidates_that_wait_for_an_unmasked_phase_do_not_stop_the_drawing(here):
    train = {"unmasked_epochs": 1, "epochs": 1, "lr": {"loguniform": [1e-4, 1e-2]}}
    data = [LONG[0] | {"holdout": "10%"}]
    places = Places(datasets=data, strategies=["plain", "rand"], train=train, tune={"trials": 4})
    assert len({places.begin().assignment.settings["train_lr"] for _ in range(4)}) == 4 and places.begin() is None


@pytest.mark.parametrize("dies", [False, True])
def test_a_helpers_chunks_give_the_same_rows(here, monkeypatch, dies):
    sweep = {"datasets": LONG, "strategies": ["greedy_3x3", "pretrained"]}
    places, done, run = Places(**sweep), [], CellEvaluations._run
    owner, helper = places.with_a_helper()

    def counted(self, step, weights, number, *rest):
        if dies and number == 3 and self is helper.replicas.replica.evaluations:
            raise KeyboardInterrupt
        done.append((number, self is helper.replicas.replica.evaluations))
        return run(self, step, weights, number, *rest)

    monkeypatch.setattr(CellEvaluations, "_run", counted)
    places.advance(helper, lambda progress: progress.stage == Stage.EVALUATING)
    with pytest.raises(KeyboardInterrupt) if dies else nullcontext():
        places.advance(helper)
    places.advance(owner)
    by_the_owner = [4, 5, 6, 7, 3] if dies else []
    assert done == [(n, True) for n in range(8 - len(by_the_owner))] + [(n, False) for n in by_the_owner]
    monkeypatch.undo()
    (step,) = owner.assignment.steps[1:]
    alone = run_here(here, location=str(here / "alone"), **sweep)
    assert alone.store.table(alone.store.manifest(step), layout.ROWS).equals(
        places.store.table(places.store.manifest(step), layout.ROWS)
    )
    assert places.agenda.is_over() and not list(Path(here, "results/work").iterdir())


def test_the_owner_waits_for_a_helper_and_fails_with_its_audit(here, monkeypatch):
    places = Places(datasets=LONG, strategies=["greedy_3x3", "pretrained"])
    owner, helper = places.with_a_helper()
    places.advance(helper, lambda progress: progress.stage == Stage.EVALUATING)
    places.board.take(owner.assignment.number, 0)
    for _ in range(4):
        next(owner.steps)
    (step,) = owner.assignment.steps[1:]
    assert not owner.progress.open_steps and places.store.manifest(step) is None
    monkeypatch.setattr(CellEvaluations, "_run", mock.Mock(side_effect=AuditFailed("a fast path was wrong")))
    monkeypatch.setattr(places.board, "take", lambda assignment, chunk: chunk == 0)
    places.advance(helper)
    places.store.files.write(layout.chunk(step, None, 5), b"by a replica that had not heard")
    places.advance(owner)
    assert not places.store.files.names(layout.work_folder(step))
    assert "a fast path was wrong" in owner.progress.failures[step] and places.store.manifest(step) is None


def test_new_replicas_are_started_only_for_a_long_tail(here, monkeypatch):
    places = Places(datasets=LONG, strategies=["pretrained"])
    number = places.begin().assignment.number
    places.agenda.progress(number, TrialProgress(Stage.EVALUATING, share=0.5, open_steps=["step"]))
    assert places.begin() is None
    monkeypatch.setattr(helping, "COLD_START_SECONDS", -1)
    assert [bool(places.begin()) for _ in range(5)] == [True, True, True, False, False]  # four chunks are left


def test_progress_shows_the_epoch_the_loss_and_the_sweeps_time_left(here, monkeypatch, capsys):
    monkeypatch.setattr(bars, "LINE_SECONDS", -1)
    places = Places(strategies=["rand"], seeds=[0, 1], train={"epochs": 1000})
    number, curve = places.begin().assignment.number, [{"epoch": 2.0, "loss": 0.4321, "phase": "masked"}]
    for seconds, share in [(0, 0.1), (10, 0.2), (20, 0.3)]:
        with mock.patch.object(bars.time, "monotonic", return_value=1e9 + seconds):
            places.agenda.progress(number, TrialProgress(Stage.TRAINING, share=share, curve=curve))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "  digits tiny rand seed=0: training, epoch 3, loss 0.432, 30%, about 70 s left",
        "  the whole sweep: about 3 min left",
    ]


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two places")
def test_killing_a_helping_replica_loses_only_its_chunk(here):
    sweep = sleeping_sweep(log := here / "chunks", short_cells=1, short_images=4, long_images=64, seconds=0.25)
    resources = {"replicas": 1, "cpus_per_replica": 1, "max_concurrent": 2}
    with launch("run", write_sweep(**sweep, strategies=None, resources=resources)) as launched:
        os.kill(launched.until(lambda: first_helper(log)), signal.SIGKILL)
        text = launched.ends_with(0)
    chunks = chunks_begun(log).query("seed == 0")
    assert "a helper of long" in text and (len(chunks), chunks["first"].nunique()) == (17, 16)
    assert masksweep.rows("s.yaml").query("dataset == 'long'")["image"].nunique() == 64
