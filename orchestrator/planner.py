"""Turns a sweep file into a plan: its cells, their steps and the steps' ids.

`plan/` plans single cells and `tuning/` plans hyperparameter studies. This module puts the two together.
"""

from collections.abc import Callable

from orchestrator.plan.cell_planner import CellPlanner
from orchestrator.plan.inputs import Inputs
from orchestrator.plan.packed_plan import InputsElsewhere, PackedPlan
from orchestrator.plan.packer import pack
from orchestrator.plan.steps import Plan
from orchestrator.plan.stored_step_checks import recheck_finished_steps
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import Grid, expand
from orchestrator.tuning.study_planner import TunedSweepPlanner
from tasks.core.errors import InputError


def make_plan(grid: Grid, download: bool = False, announce: Callable[[str], None] = lambda message: None) -> Plan:
    """Plan every cell of a sweep. Cells that differ only in settings which they do not use become one.

    Data and weights that are not on this machine are listed in the plan's `missing`, unless `download` fetches them.
    `announce` is told about each input before it is inspected, which can take a while.
    """
    inputs = Inputs(grid, download, announce)
    planner = CellPlanner(grid, inputs)
    tuned = TunedSweepPlanner(planner, grid.tuning) if grid.tuning else None

    def plan() -> Plan:
        cells = tuned.cells() if tuned else [planner.cell(cell) for cell in grid.cells]
        distinct = {cell.id: cell for cell in cells}
        return Plan(
            grid=grid,
            cells=list(distinct.values()),
            notes=list(inputs.notes),
            missing=inputs.missing,
            data_lines=inputs.data_lines(),
            studies=tuned.records if tuned else {},
            again=plan,
            inherited=inputs.parent_images.hashes,
        )

    return plan()


def ready_plan(grid: Grid, announce: Callable[[str], None], may_be_elsewhere: bool = False) -> Plan:
    """Plan a sweep and download the data and weights that it lacks, and return the completed plan.

    The sweep is checked first, so that a mistake in it shows before any download. With `may_be_elsewhere`, a local path
    that does not exist is no error, because a cluster's workers may have it. The plan is then returned unfinished, with
    that path in its `missing`.
    """
    plan = make_plan(grid)
    absent = [missing for missing in plan.missing if not missing.fetchable]
    if absent and may_be_elsewhere:
        return plan
    if absent:
        raise InputError("\n".join(map(str, absent)))
    if plan.missing:
        plan = make_plan(grid, download=True, announce=announce)
    if plan.missing:
        raise plan.missing[0]
    recheck_finished_steps(plan)
    return plan


class SweepPlanner:
    """Plans one sweep for a run, and plans it again whenever a hyperparameter study has made a decision."""

    def __init__(
        self, document: Document, store: Store, announce: Callable[[str], None], may_be_elsewhere: bool = False
    ) -> None:
        self._document = document
        self._store = store
        self._announce = announce
        self._may_be_elsewhere = may_be_elsewhere
        self._first_plan: Plan | None = None

    def plan(self) -> PackedPlan:
        """Plan the sweep's cells, taking account of the tuning decisions stored so far, and return a `PackedPlan`.

        The first call reads the data sets and models, downloading them if need be. Later calls reuse what it found.

        Raises:
            InputsElsewhere: `may_be_elsewhere` was set, and some data or weights are not on this machine.
        """
        if self._first_plan is None:
            plan = ready_plan(expand(self._document, self._store), self._announce, self._may_be_elsewhere)
            if plan.missing:
                raise InputsElsewhere(self._document)
            self._first_plan = plan
        else:
            self._store.files.is_store = True  # the run has created it by now, so its absence is an outage
            plan = self._store.files.outlast(self._first_plan.again)
            if plan.missing:
                raise plan.missing[0]
        return pack(plan, self._store)
