"""The defences that a cell has certified, each with the conditions of its number."""

from orchestrator.results.older_maps import doubts_about, may_be_falsely_certified
from orchestrator.store.selecting import one_evaluation
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.defences.claims import Claim
from tasks.evaluations.declarations import PERCENT, Declarations

HALF_PRECISION = "That is empirical: it was measured in mixed precision, and the saved model runs in float32."
CHOSEN_ON_THEM = "A search chose among its candidates on those very images, so the figure may be too high."
NOT_CHECKED_AGAIN = "An earlier release measured it, and the sweep has not been run since to check that it holds."


def certificates_of(sweep: SweepMap, state: CellState, evaluation: str | None = None) -> list[Claim]:
    """One claim for each certification that has finished, or only for the one that `evaluation` names."""
    steps = [step for step in state.record.evaluations if step.defence and step.id in state.manifests]
    if may_be_falsely_certified(sweep, state.record):
        steps = []
    claims = {step.id: claim for step in steps if (claim := _claim(sweep, state, step))}
    steps = [step for step in steps if step.id in claims]
    return [claims[step.id] for step in (steps if evaluation is None else [one_evaluation(steps, evaluation)])]


def _claim(sweep: SweepMap, state: CellState, step: EvaluationRecord) -> Claim | None:
    assert step.defence is not None and step.id is not None
    result, declared = state.manifests[step.id].result, (sweep.declarations or {}).get(step.kind, Declarations())
    metrics = {measured["metric"]: measured for measured in result["metrics"]}
    if (headline := metrics.pop(step.defence.metric, None)) is None:
        return None
    label, split = declared.metric(step.defence.metric).label, state.record.facts.get("split")
    images = f"{headline['n']:,} images of {state.record.names['dataset']}"
    if split not in (None, "all"):
        images += f" ({split})"
    sentences = [f"{label.capitalize()}: {headline['value']:.1%}.", f"That is the share of {images} that are"]
    sentences[1] += f" {step.defence.promise}."
    others = [
        f"{declared.metric(name).label} {metrics[name]['value']:.1%}"
        for name in declared.in_order(metrics)
        if declared.metric(name).unit == PERCENT
    ]
    if others:
        sentences.append(f"On the same images: {', '.join(others)}.")
    if empirical := step.columns.get("precision") == "mixed":
        sentences.append(HALF_PRECISION)
    if state.record.candidate:
        sentences.append(CHOSEN_ON_THEM)
    if result["skipped"]:
        sentences.append(f"Unreadable images that were left out: {result['skipped']:,}.")
    if doubts_about(sweep):
        sentences.append(NOT_CHECKED_AGAIN)
    sentences += sweep.notes_on(state.record)
    return Claim(step.defence.settings, headline["value"], sentences, empirical, result.get("probe"))
