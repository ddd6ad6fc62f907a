"""The conditions under which a number was measured, as sentences that go wherever the number is shown."""

from collections.abc import Collection

from orchestrator.console.terminal import count
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.evaluations.declarations import Declarations


def conditions_of(sweep: SweepMap, state: CellState, step: EvaluationRecord) -> list[str]:
    """Return the caveats to show beside one evaluation's results: on its data, model, tuning and skipped images."""
    return [*sweep.notes_on(state.record), *skipped_images(state, step)]


def drawbacks_of(declared: Declarations, shown: Collection[str]) -> list[str]:
    """Return the names of the metrics that measure a defence's downside, such as its alert rate, except those `shown`.

    A downside is a metric that the evaluation declares for its main table, and that is better when lower.
    """
    return [name for name in declared.side_by_side if name not in shown and declared.metric(name).better == "lower"]


def skipped_images(state: CellState, step: EvaluationRecord) -> list[str]:
    """Return sentences that say how many unreadable images a cell's training and one of its evaluations skipped.

    There is no sentence for one that skipped none.
    """
    images = "the holdout" if state.record.facts.get("split") == "holdout" else "the evaluation"
    steps = {"training": state.training, images: state.manifest_of(step)}
    dataset = state.record.names["dataset"]
    return [
        f"Dataset {dataset}: skipped {count(manifest.result['skipped'], 'unreadable image')} in {where}."
        for where, manifest in steps.items()
        if manifest and manifest.result["skipped"]
    ]
