"""Turns the cells that lack steps into Tune's jobs, and follows them for the terminal and for MLflow."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.cluster import checks
from orchestrator.cluster.replica import STOPPED, Launch
from orchestrator.cluster.trial import CONNECTING, WORKING, Job
from orchestrator.cluster.tuning import nccl_complaint, run_jobs
from orchestrator.planning import Cell, Plan
from orchestrator.progress import CellProgress
from orchestrator.results import write_results
from orchestrator.store.files import StoreError
from orchestrator.store.steps import Store
from orchestrator.sweep_map import CellState, SweepMap, read_states
from orchestrator.terminal import Terminal, duration
from orchestrator.tracking import BackgroundMirror

RESULTS_SECONDS = 60  # results.parquet follows a running sweep, at most this often


def _costs(cell: Cell, missing: list[str]) -> tuple[float, float]:
    """Passes of training and of evaluation. Early exits are taken to save half of the latter."""
    training = cell.training.passes or 0 if cell.training and cell.training.id in missing else 0
    return training, sum(step.passes or 0 for step in cell.evaluations if step.id in missing) / 2


class Launcher:
    def __init__(
        self,
        plan: Plan,
        sweep: SweepMap,
        store: Store,
        states: list[CellState],
        mirror: BackgroundMirror,
        terminal: Terminal,
    ) -> None:
        self.plan, self.store, self.mirror, self.terminal = plan, store, mirror, terminal
        self.sweep, self._results_written = sweep, time.monotonic()
        self.failures: dict[str, str] = {}
        self.work: list[tuple[Cell, CellState]] = []
        self._steps: dict[str, list[str]] = {}
        covered: set[str] = set()
        for cell, state in zip(plan.cells, states, strict=True):
            if own := [step for step in state.missing if step not in covered]:
                covered.update(own)
                # Given weights' seeds share steps, which go to one cell so that the others need not wait for it.
                self._steps[cell.id] = state.record.step_ids if cell.training else own
                self.work.append((cell, state))
        self.work.sort(key=lambda pair: -sum(_costs(pair[0], pair[1].missing)))  # longest first packs best
        self._started: dict[int, float] = {}
        self._points: dict[int, int] = {}
        self._said: set[str] = set()
        self._finished = 0
        self._stalls: dict[int, str | None] = {}
        self.unsaved: dict[int, str] = {}
        """The labels of the cells whose latest work is not known to be in the store."""

    def run(self, private: bool, scratch: Path, proof: str, log: Path, stopping: Callable[[], bool]) -> None:
        self._stopping = stopping
        wanted, document = self.plan.grid.resources, self.plan.grid.document
        trainings = [cell.training for cell, state in self.work if cell.training and cell.training.id in state.missing]
        batch = min((training.recipe.batch_size for training in trainings), default=None)
        shape = checks.settle_shape(self.plan, len(self.work), batch, private, self.terminal.say)
        if not private:
            checks.check_visibility(self.plan, shape, self.store.files.location, proof)
        self.terminal.say(f"Each cell gets {shape}. Ray's log: {log}")
        self._nccl_complaint = partial(nccl_complaint, log, log.stat().st_size)
        launch = Launch(
            self.store.files.location,
            document.base,
            document.plugins,
            shape.replicas,
            shape.cpus,
            shape.gpus,
            accelerate=wanted.gpus_per_replica != 0,
            checkpoint_seconds=wanted.checkpoint_seconds,
            stop_file=f"{proof}.stop",
            scratch=str(scratch) if private else None,
            modules=document.modules,
            stall_seconds=wanted.stall_seconds,
            one_node=shape.one_node,
        )
        jobs = [
            Job(
                pickle.dumps(replace(cell, subject=cell.subject.without_indexes())),
                state.record.training,
                self._steps[cell.id],
            )
            for cell, state in self.work
            if cell.subject
        ]
        with CellProgress(self.terminal) as self.progress:
            if not stopping():
                run_jobs(launch, jobs, wanted.max_concurrent, scratch, self, stopping)
        self.store.files.delete(launch.stop_file)

    def news(self, job: int, news: dict[str, Any]) -> None:
        cell, state = self.work[job]
        self._started.setdefault(job, time.monotonic())
        self.failures |= news["failures"]
        training, evaluation = _costs(cell, state.missing)
        share = news.get("share", 0.0)
        done = {"training": share * training, "evaluating": training + share * evaluation}.get(news["phase"], 0)
        if news["phase"] in WORKING or news.get("unsaved"):
            self.unsaved[job] = cell.label
        elif news["phase"] == STOPPED:
            self.unsaved.pop(job, None)
        if (stall := news.get("stall")) and not self._stalls.get(job):
            self.terminal.warn(f"{cell.label} has stalled: {stall}. It goes on waiting; Ctrl-C stops the run.")
        self._stalls[job] = stall
        self.progress.update(
            cell.label, "stalled" if stall else news["phase"], min(done / max(training + evaluation, 1), 1)
        )
        for device in sorted(set(news.get("devices", ())) - self._said):
            self._said.add(device)
            self.terminal.say(f"Running on {device}.")
        for note in set(news.get("notes", ())) - self._said:
            self._said.add(note)
            self.terminal.warn(note)
        curve = news.get("curve", [])
        if self._points.get(job) != len(curve):
            self._points[job] = len(curve)
            self.mirror.update(replace(state, claimed=True, started=True), curve)

    def retrying(self, job: int) -> None:
        self.terminal.warn(
            f"{self.work[job][0].label}: a process or node died or stopped answering. "
            "Resuming from the last checkpoint."
        )

    def finished(self, job: int, lost: str | None) -> None:
        cell, before = self.work[job]
        self.progress.remove(cell.label)
        self._finished += 1
        self.unsaved.pop(job, None)
        own = self._steps[cell.id]
        if lost and (complaint := self._nccl_complaint()):
            lost = f"its processes died again and again, and NCCL said: {complaint} ({CONNECTING})"
        self.failures |= dict.fromkeys(own, lost) if lost else {}
        with suppress(StoreError):
            for step in set(own).intersection(read_states(self.store, [before.record])[0].missing) if lost else ():
                self.store.fail(step, lost or "", {})
            self.mirror.update(read_states(self.store, [before.record])[0])
            if time.monotonic() - self._results_written > RESULTS_SECONDS and not self._stopping():
                write_results(self.store, self.sweep, read_states(self.store, self.sweep.cells))
                self._results_written = time.monotonic()
        seconds = time.monotonic() - self._started.get(job, time.monotonic())
        outcome = f"done in {duration(seconds)}" if self.failures.keys().isdisjoint(own) else "failed"
        self.terminal.say(f"[{self._finished}/{len(self.work)}] {cell.label}: {outcome}")
