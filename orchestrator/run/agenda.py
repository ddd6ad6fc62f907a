"""What to begin when a place comes free: a cell that need not wait, else a new candidate, else another's chunks."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from orchestrator.execute.messages import Assignment, TrialProgress
from orchestrator.plan.packed import PackedPlan
from orchestrator.run import searching
from orchestrator.run.following import Follower
from orchestrator.run.helping import Running, most_in_need
from orchestrator.run.preparing import forget_failures, save_indexes
from orchestrator.run.work import CellToRun, cells_to_run
from orchestrator.store.errors import StoreError
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.succession import take_over
from tasks.core.errors import MasksweepError


class Agenda:
    """A `WorkSource`. With searches, the plan is made again whenever one of them has moved on."""

    def __init__(
        self,
        plan: PackedPlan,
        states: list[CellState],
        replan: Callable[[], PackedPlan],
        store: Store,
        follower: Follower,
    ) -> None:
        self.store, self.follower, self._replan = store, follower, replan
        self.problem: Exception | None = None
        """Why the searches cannot go on."""
        self._numbers = itertools.count()
        self._running: dict[int, Running] = {}
        self._helpers: dict[int, Running] = {}
        self._begun: set[str] = set()
        self._steps_seen: set[str] = set()
        self._stopped: set[int] = set()
        self._warm = False
        self._adopt(plan, states)

    def _adopt(self, plan: PackedPlan, states: list[CellState]) -> None:
        self.plan, self._steps_seen = plan, self._steps_seen | plan.sweep.step_ids
        self._stored = set(self.store.manifests({cell.unmasked for cell in plan.sweep.cells if cell.unmasked}))
        self.waiting = [cell for cell in cells_to_run(plan, states, self._stored) if cell.record.id not in self._begun]
        self._undrawn = searching.next_to_draw(plan.sweep)
        self.follower.expect(plan, self.waiting)

    def _move_on(self, decide: Callable[[], None] = lambda: None) -> None:
        """The cells that are running are left to finish, whatever goes wrong here."""
        if self.problem is not None:
            return
        try:
            decide()
            plan = self._replan()
            for note in (note for note in plan.notes if note not in self.plan.notes):
                self.follower.terminal.say(note)
            save_indexes(self.store, plan, but=self.plan)
            take_over(self.store, plan.sweep)
            forget_failures(self.store, plan.sweep.step_ids - self._steps_seen)
            self._adopt(plan, read_states(self.store, plan.sweep.cells))
        except (MasksweepError, OSError) as error:
            self._give_up(error)

    def _give_up(self, problem: Exception) -> None:
        self.problem, self.waiting, self._undrawn = problem, [], None

    def is_over(self) -> bool:
        return not (self.waiting or self._running or self._undrawn)

    def _must_wait(self, cell: CellToRun) -> bool:
        """For a cell that has one of its steps, or that is on its way through the same unmasked phase."""
        awaited = cell.unmasked if cell.unmasked not in self._stored else None
        return any(
            not set(cell.assignment.steps).isdisjoint(other.cell.assignment.steps)
            or (awaited is not None and awaited == other.cell.unmasked and not other.is_past_unmasked)
            for other in self._running.values()
        )

    def _ready(self) -> CellToRun | None:
        return next((cell for cell in self.waiting if not self._must_wait(cell)), None)

    def take(self, place_is_free: bool) -> Assignment | None:
        # One candidate may queue, so that a cluster sees that it should grow. More would be drawn knowing too little.
        may_draw = place_is_free or all(one.progress.devices for one in self._running.values())
        most_waiting = len(self.plan.sweep.searches) * (len(self._running) + 1)
        while may_draw and (undrawn := self._undrawn) and len(self.waiting) < most_waiting and not self._ready():
            self._move_on(partial(searching.draw, self.store, self.plan.sweep, undrawn.search))
        if (cell := self._ready()) is not None:
            self.waiting = [other for other in self.waiting if other is not cell]
            self._begun.add(cell.record.id)
            number, self._warm = next(self._numbers), False
            self._running[number] = Running(cell, number)
            return replace(cell.assignment, number=number)
        if place_is_free and (owner := most_in_need(self._running.values(), self._warm)):
            number, self._warm = next(self._numbers), False
            self._helpers[number] = owner
            return owner.help(number)
        return None

    def progress(self, number: int, progress: TrialProgress) -> bool:
        if number in self._helpers:
            self.follower.helper_progress(self._helpers[number].cell, progress)
            return True
        (running := self._running[number]).hear(progress)
        self.follower.progress(running.cell, progress, len(running.helpers))
        if (unmasked := running.cell.unmasked) and unmasked not in self._stored:
            self._look_for(unmasked)
        if progress.rung is not None and self.problem is None:
            try:
                if not searching.goes_on(self.store, self.plan.sweep, running.cell.record, progress.rung):
                    self._stopped.add(number)
            except MasksweepError as error:
                self._give_up(error)
        return number not in self._stopped

    def _look_for(
        self,
        unmasked: str,
    ) -> None:
        if any(cell.unmasked == unmasked for cell in self.waiting):
            with suppress(StoreError):
                if self.store.manifest(unmasked):
                    self._stored.add(unmasked)

    def retrying(self, number: int) -> None:
        self.follower.retrying((self._helpers.get(number) or self._running[number]).cell, number in self._helpers)

    def finished(self, number: int, given_up: str | None) -> None:
        self._warm = given_up is None
        if (owner := self._helpers.pop(number, None)) is not None:
            owner.helpers.discard(number)
            owner.exhausted = True
            return
        running = self._running.pop(number)
        record, cause = running.cell.record, running.progress.diverged
        if unmasked := running.cell.unmasked:
            self._look_for(unmasked)
        if cause is None and number not in self._stopped:
            self.follower.finished(running.cell, given_up)
            if record.candidate and (self._undrawn or not self.waiting):  # a draw goes by the plan's merits
                self._move_on()
            return

        def stop() -> None:
            if cause is not None:
                searching.record_divergence(self.store, self.plan.sweep, record, cause, running.progress.curve)
            searching.discard_checkpoint(self.store, record)
            self._begun.discard(record.id)  # it is taken up again if all the others diverge

        rung = running.progress.rung
        self._move_on(stop)
        self.follower.stopped(running.cell, f"after epoch {rung.epoch}" if rung else "as its loss diverged")
        self.follower.expect(self.plan, self.waiting)
