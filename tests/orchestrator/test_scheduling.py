"""What a free slot is given: no cell that would wait, and at the end the chunks of another."""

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
from orchestrator.execute.chunk_board import LocalBoard
from orchestrator.execute.evaluation import CellEvaluations
from orchestrator.execute.in_process import InProcessReplicas
from orchestrator.execute.messages import ReplicaSettings, Stage, TrialProgress
from orchestrator.execute.step_sequence import StepSequence
from orchestrator.plan.packer import pack
from orchestrator.planner import SweepPlanner
from orchestrator.run.coordinator import Coordinator
from orchestrator.run.progress_reporter import ProgressReporter
from orchestrator.run.store_setup import save_indexes
from orchestrator.scheduling import work_sharing
from orchestrator.scheduling.events import CandidateStopped, CellFinished, PlanChanged, TrialReported, TrialRestarted
from orchestrator.scheduling.trial_queue import TrialQueue
from orchestrator.store import layout
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from tasks.scoring.audit import AuditFailed
from tests.helpers import plan_of, run_here, write_sweep
from tests.processes import launch

LONG = [{"name": "digits", "limit": {"train": 16, "eval": 32}}]


class Slots:
    """A coordinator whose assignments are each run by a replica in this process, as far as a test wants."""

    def __init__(self, **sweep):
        self.store = Store("results")
        self.board = LocalBoard(contested=True)
        planner = SweepPlanner(Document.read(write_sweep(**sweep)), self.store, print).plan
        plan = planner()
        save_indexes(self.store, plan)
        queue = TrialQueue([ProgressReporter(Terminal(), on_outage=print)])
        self.coordinator = Coordinator(queue, self.store, planner, plan, read_states(self.store, plan.sweep.cells))

    def begin(self):
        assignment = self.coordinator.take(slot_is_free=True)
        if assignment is None:
            return None
        replicas = InProcessReplicas(ReplicaSettings(self.store.files.location), torch.device("cpu"))
        sequence = StepSequence(assignment, self.store, replicas, self.board)
        sequence.steps = sequence.run()
        return sequence

    def advance(self, sequence, until=lambda progress: False):
        for _ in sequence.steps:
            self.coordinator.report(sequence.assignment.number, sequence.progress)
            if until(sequence.progress):
                return
        self.coordinator.report(sequence.assignment.number, sequence.progress)
        self.coordinator.finished(sequence.assignment.number, None)

    def with_a_helper(self):
        """The longer of two cells has just opened its chunks, and the slot of the other has come to help."""
        owner, short = self.begin(), self.begin()
        self.advance(short)
        assert self.begin() is None
        self.advance(owner, lambda progress: progress.open_steps)
        assert self.coordinator.take(slot_is_free=False) is None
        return owner, self.begin()


def queue_of(**sweep):
    """A queue with a plan of which nothing is done, and the list that collects its events. No store is created."""
    plan = pack(plan_of(**sweep), Store("results"))
    events = []
    queue = TrialQueue([events.append])
    queue.adopt(plan, [CellState(record, {}) for record in plan.sweep.cells], set())
    return queue, events


def test_the_queue_announces_each_trials_life_and_touches_no_store(here):
    queue, events = queue_of(strategies=["plain", "greedy"])
    longest = queue.take(slot_is_free=True)
    assert longest.record.names["strategy"] == "greedy"
    progress = TrialProgress(Stage.TRAINING)
    queue.report(longest.number, progress)
    queue.restarted(longest.number)
    queue.finish(longest.number, "it died")
    assert isinstance(events[0], PlanChanged)
    assert events[1:] == [
        TrialReported(longest, progress, 0),
        TrialRestarted(longest),
        CellFinished(longest, "it died"),
    ]
    assert not queue.is_over()
    queue.drain()
    assert queue.is_over()
    assert not Path("results").exists()


def test_a_stopped_candidate_waits_again_only_if_the_plan_still_wants_it(here):
    queue, events = queue_of(datasets=[LONG[0] | {"holdout": "10%"}], train={"lr": [0.1, 0.2]}, tune={})
    candidate = queue.take(slot_is_free=True)
    queue.report(candidate.number, TrialProgress(diverged="nan"))
    queue.finish(candidate.number, None)
    assert events[-2] == CandidateStopped(candidate, None)
    assert candidate.record in [assignment.record for assignment in queue.waiting]

    again = queue.take(slot_is_free=True)
    queue.report(again.number, TrialProgress(diverged="nan"))
    queue.drain()
    queue.finish(again.number, None)
    assert queue.is_over()


def test_parents_go_first_and_their_followers_hold_no_slot_meanwhile(here):
    strategies = [
        {"name": "long", "kind": "rand", "train": {"unmasked_epochs": 0, "epochs": 99}},
        "plain",
        "greedy_3x3",
    ]
    slots = Slots(strategies=strategies, train={"unmasked_epochs": 1, "epochs": 1})
    leader, long = slots.begin(), slots.begin()
    assert [one.assignment.record.columns["strategy"] for one in (leader, long)] == ["greedy_3x3", "long"]
    assert leader.assignment.record.columns["train_lr"] == 0.001
    assert slots.begin() is None
    slots.advance(leader, lambda progress: progress.stage == Stage.EVALUATING)
    assert slots.begin().assignment.record.columns["strategy"] == "plain"
    assert not slots.coordinator.is_over()


def test_candidates_that_wait_for_an_unmasked_phase_do_not_stop_the_drawing(here):
    train = {"unmasked_epochs": 1, "epochs": 1, "lr": {"loguniform": [1e-4, 1e-2]}}
    data = [LONG[0] | {"holdout": "10%"}]
    slots = Slots(datasets=data, strategies=["plain", "rand"], train=train, tune={"trials": 4})
    assert len({slots.begin().assignment.record.columns["train_lr"] for _ in range(4)}) == 4
    assert slots.begin() is None


@pytest.mark.parametrize("dies", [False, True])
def test_a_helpers_chunks_give_the_same_rows(here, monkeypatch, dies):
    sweep = {"datasets": LONG, "strategies": ["greedy_3x3", "pretrained"]}
    slots, done, run = Slots(**sweep), [], CellEvaluations._run
    owner, helper = slots.with_a_helper()

    def counted(self, step, weights, number, *rest):
        if dies and number == 3 and self is helper.replicas.replica.evaluations:
            raise KeyboardInterrupt
        done.append((number, self is helper.replicas.replica.evaluations))
        return run(self, step, weights, number, *rest)

    monkeypatch.setattr(CellEvaluations, "_run", counted)
    slots.advance(helper, lambda progress: progress.stage == Stage.EVALUATING)
    with pytest.raises(KeyboardInterrupt) if dies else nullcontext():
        slots.advance(helper)
    slots.advance(owner)
    by_the_owner = [4, 5, 6, 7, 3] if dies else []
    assert done == [(n, True) for n in range(8 - len(by_the_owner))] + [(n, False) for n in by_the_owner]
    monkeypatch.undo()
    (step,) = owner.assignment.steps[1:]
    alone = run_here(here, location=str(here / "alone"), **sweep)
    assert alone.store.table(alone.store.manifest(step), layout.ROWS).equals(
        slots.store.table(slots.store.manifest(step), layout.ROWS)
    )
    assert slots.coordinator.is_over()
    assert not list(Path(here, "results/work").iterdir())


def test_the_owner_waits_for_a_helper_and_fails_with_its_audit(here, monkeypatch):
    slots = Slots(datasets=LONG, strategies=["greedy_3x3", "pretrained"])
    owner, helper = slots.with_a_helper()
    slots.advance(helper, lambda progress: progress.stage == Stage.EVALUATING)
    slots.board.take(owner.assignment.number, 0)
    for _ in range(4):
        next(owner.steps)
    (step,) = owner.assignment.steps[1:]
    assert not owner.progress.open_steps
    assert slots.store.manifest(step) is None
    monkeypatch.setattr(CellEvaluations, "_run", mock.Mock(side_effect=AuditFailed("a fast path was wrong")))
    monkeypatch.setattr(slots.board, "take", lambda assignment, chunk: chunk == 0)
    slots.advance(helper)
    slots.store.files.write(layout.chunk(step, None, 5), b"by a replica that had not heard")
    slots.advance(owner)
    assert not slots.store.files.names(layout.work_folder(step))
    assert "a fast path was wrong" in owner.progress.failures[step]
    assert slots.store.manifest(step) is None


def test_new_replicas_are_started_only_for_a_long_tail(here, monkeypatch):
    slots = Slots(datasets=LONG, strategies=["pretrained"])
    number = slots.begin().assignment.number
    slots.coordinator.report(number, TrialProgress(Stage.EVALUATING, share=0.5, open_steps=["step"]))
    assert slots.begin() is None
    monkeypatch.setattr(work_sharing, "COLD_START_SECONDS", -1)
    assert [bool(slots.begin()) for _ in range(5)] == [True, True, True, False, False]  # four chunks are left


def test_progress_shows_the_epoch_the_loss_and_the_sweeps_time_left(here, monkeypatch, capsys):
    monkeypatch.setattr(bars, "LINE_SECONDS", -1)
    slots = Slots(strategies=["rand"], seeds=[0, 1], train={"epochs": 1000})
    number, curve = slots.begin().assignment.number, [{"epoch": 2.0, "loss": 0.4321, "phase": "masked"}]
    for seconds, share in [(0, 0.1), (10, 0.2), (20, 0.3)]:
        with mock.patch.object(bars.time, "monotonic", return_value=1e9 + seconds):
            slots.coordinator.report(number, TrialProgress(Stage.TRAINING, share=share, curve=curve))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "  digits tiny rand seed=0: training, epoch 2, loss 0.432, 30%, about 70 s left",
        "  the whole sweep: about 3 min left",
    ]


def test_the_sweep_has_no_less_time_left_than_its_slowest_cell(monkeypatch, capsys):
    monkeypatch.setattr(bars, "LINE_SECONDS", -1)
    shown = bars.ProgressBars(Terminal())
    for seconds, share, passes_done in [(0, 0.1, 100), (10, 0.2, 1100)]:  # other cells did most of those passes
        with mock.patch.object(bars.time, "monotonic", return_value=1e9 + seconds):
            shown.update("slow", "training", share)
            shown.update_sweep(passes_done, left=800, may_shrink=False)
    assert capsys.readouterr().out.splitlines()[-1] == "  the whole sweep: about 80 s left"


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two slots")
def test_killing_a_helping_replica_loses_only_its_chunk(here):
    sweep = sleeping_sweep(log := here / "chunks", short_cells=1, short_images=4, long_images=64, seconds=0.25)
    resources = {"replicas": 1, "cpus_per_replica": 1, "max_concurrent": 2}
    with launch("run", write_sweep(**sweep, strategies=None, resources=resources)) as launched:
        os.kill(launched.until(lambda: first_helper(log)), signal.SIGKILL)
        text = launched.ends_with(0)
    chunks = chunks_begun(log).query("seed == 0")
    assert "a helper of long" in text
    assert (len(chunks), chunks["first"].nunique()) == (17, 16)
    assert masksweep.rows("s.yaml").query("dataset == 'long'")["image"].nunique() == 64
