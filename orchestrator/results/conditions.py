"""The conditions under which a number was measured, as sentences that go wherever the number is shown."""

from collections.abc import Collection

from orchestrator.console.terminal import count
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.evaluations.declarations import Declarations


def conditions_of(sweep: SweepMap, state: CellState, step: EvaluationRecord) -> list[str]:
    """Return the caveats to show beside one evaluation's results: on its data, model, tuning and skipped images."""
    return [*sweep.notes_on(state.record), *step.notes, *skipped_images(state, step)]


def drawbacks_of(declared: Declarations, shown: Collection[str]) -> list[str]:
    """Return the names of the metrics that measure a defence's downside, such as its alert rate, except those `shown`.

    A downside is a metric that the evaluation declares for its main table, and that is better when lower.
    """
    return [name for name in declared.side_by_side if name not in shown and declared.metric(name).better == "lower"]


def skipped_images(state: CellState, step: EvaluationRecord) -> list[str]:
    """Return sentences that say how many unreadable images a cell's training and one of its evaluations skipped.

    There is no sentence for one that skipped none.
    """
    record = state.record
    images = "the holdout" if record.split_of(step) == "holdout" else "the evaluation"
    steps = (
        (record.names["dataset"], "training", state.training),
        (record.dataset_of(step), images, state.manifest_of(step)),
    )
    return [
        f"Dataset {dataset}: skipped {count(manifest.result['skipped'], 'unreadable image')} in {where}."
        for dataset, where, manifest in steps
        if manifest and manifest.result["skipped"]
    ]
