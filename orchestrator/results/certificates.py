"""The defences that a cell has certified."""

from orchestrator.store.selecting import one_evaluation
from orchestrator.store.states import CellState
from tasks.core.values import DefenceSettings


def certificates_of(state: CellState, evaluation: str | None = None) -> list[tuple[DefenceSettings, float]]:
    """The defences whose certification has finished, each with its certified accuracy."""
    found = [
        (step, step.defence.settings, metric["value"])
        for step in state.record.evaluations
        if step.defence and step.id in state.manifests
        for metric in state.manifests[step.id].result["metrics"]
        if metric["metric"] == step.defence.metric
    ]
    steps = [step for step, _, _ in found]
    chosen = steps if evaluation is None else [one_evaluation(steps, evaluation)]
    return [(settings, accuracy) for step, settings, accuracy in found if step in chosen]
