"""From a grid to a plan."""

from collections.abc import Callable

from orchestrator.plan.cells import CellPlanner
from orchestrator.plan.inputs import Inputs
from orchestrator.plan.rechecking import recheck_finished_steps
from orchestrator.plan.searching import plan_searches
from orchestrator.plan.steps import Plan
from orchestrator.sweep.grid import Grid
from tasks.core.errors import InputError


def make_plan(grid: Grid, download: bool = False, announce: Callable[[str], None] = lambda message: None) -> Plan:
    """Cells that differ only in settings which they do not use become one."""
    planner = CellPlanner(grid, inputs := Inputs(grid, download, announce))

    def plan() -> Plan:
        cells, searches = plan_searches(planner, grid.tuning) if grid.tuning else (map(planner.cell, grid.cells), {})
        distinct = {cell.id: cell for cell in cells}
        notes, lines, inherited = list(inputs.notes), inputs.data_lines(), inputs.parent_images.hashes
        return Plan(grid, list(distinct.values()), notes, inputs.missing, lines, searches, plan, inherited)

    return plan()


def ready_plan(grid: Grid, announce: Callable[[str], None], may_be_elsewhere: bool = False) -> Plan:
    """A plan with its inputs fetched. Nothing is downloaded until all that can be checked without it has passed."""
    plan = make_plan(grid)
    if absent := [missing for missing in plan.missing if not missing.fetchable]:
        if may_be_elsewhere:
            return plan
        raise InputError("\n".join(map(str, absent)))
    if plan.missing:
        plan = make_plan(grid, download=True, announce=announce)
    if plan.missing:
        raise plan.missing[0]
    recheck_finished_steps(plan)
    return plan
