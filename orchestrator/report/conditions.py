"""Collects the notes that are printed with a table: caveats about the data, the models, tuning and skipped images."""

from orchestrator.report.estimates import PooledResult
from orchestrator.report.wording import join_with_and
from orchestrator.results.conditions import conditions_of


def conditions_of_result(result: PooledResult) -> list[str]:
    """Return the caveats on how one result was measured, gathered from its finished seeds without repeats."""
    notes = []
    for state, evaluation in zip(result.states, result.evaluations, strict=True):
        if evaluation.id in state.manifests:
            notes += conditions_of(result.sweep, state, evaluation)
    return list(dict.fromkeys(notes))


def conditions_among(results: list[PooledResult]) -> list[str]:
    """Return the caveats on how any of these results were measured, without repeats.

    If the report compares several sweeps, each caveat begins with the names of the sweeps that it applies to.
    """
    sweeps_by_note: dict[str, dict[str, None]] = {}
    for result in results:
        for note in conditions_of_result(result):
            sweeps_by_note.setdefault(note, {})[result.config.sweep] = None
    return [
        f"({join_with_and(list(sweeps))}) {note}" if any(sweeps) else note for note, sweeps in sweeps_by_note.items()
    ]
