"""Works out what a plan has left to do, and in which order to do it."""

from dataclasses import replace

from orchestrator.execute.executor import Demand
from orchestrator.execute.messages import Assignment
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.store.states import CellState


def assignments_for(plan: PackedPlan, states: list[CellState], stored_unmasked: set[str]) -> list[Assignment]:
    """Return the work for each cell that has a training or evaluations left, in the best order to start it.

    Cells with different strategies often share the first phase of training, without masks. One of them trains it, and
    the others continue from its weights. Cells that others wait for go first. The rest go longest first, so that no
    long cell is left running alone at the end.

    Args:
        plan: The sweep's plan.
        states: What the store holds for each of the plan's cells.
        stored_unmasked: The ids of the phases without masks that are already in the store.
    """
    longest_first = sorted(_unfinished(plan, states), key=lambda assignment: -assignment.passes)
    has_leader = set(stored_unmasked)
    has_followers = set()
    assignments = []
    for assignment in longest_first:
        phase = assignment.unmasked
        if phase in has_leader:
            has_followers.add(phase)
            assignment = replace(assignment, inherits_unmasked=True)
        elif phase is not None:
            has_leader.add(phase)
        assignments.append(assignment)

    def is_awaited(assignment: Assignment) -> bool:
        return assignment.unmasked in has_followers and not assignment.inherits_unmasked

    return sorted(assignments, key=is_awaited, reverse=True)


def demand_of(assignments: list[Assignment], plan: PackedPlan) -> Demand:
    """Return the number of cells left to run, their smallest training batch and their most chunks of images.

    From these an executor chooses how many replicas each trial gets. It chooses once for the whole run, so cells whose
    hyperparameters tuning has yet to choose count too.
    """
    pending = plan.pending_cells
    cells = [assignment.cell for assignment in assignments] + pending
    trainings = [assignment.cell for assignment in assignments if assignment.trains] + pending
    batch_sizes = [cell.batch_size for cell in trainings if cell.batch_size]
    return Demand(len(cells), min(batch_sizes, default=None), max(cell.chunks for cell in cells))


def _unfinished(plan: PackedPlan, states: list[CellState]) -> list[Assignment]:
    """Return an `Assignment` for each cell that has a training or an evaluation left to run.

    Cells can have work in common. A cell is left out if earlier cells will do all that it lacks.
    """
    assignments = []
    covered: set[str] = set()
    for cell, state in zip(plan.cells, states, strict=True):
        uncovered = [step for step in state.missing if step not in covered]
        if not uncovered:
            continue
        covered.update(uncovered)
        # The seeds of an untrained model share some steps. Those go to one cell, so the others need not wait for it.
        steps = cell.record.step_ids if cell.record.training else uncovered
        assignments.append(Assignment(cell, steps, state.missing))
    return assignments
