"""The notes that go with a table's numbers: on the data, the models, their searches and skipped images."""

from orchestrator.report.estimates import Series
from orchestrator.report.table import listed
from orchestrator.results.conditions import conditions_of


def conditions_of_series(series: Series) -> list[str]:
    """Over the seeds that have finished."""
    finished = (
        (state, step) for state, step in zip(series.states, series.steps, strict=True) if step.id in state.manifests
    )
    return list(dict.fromkeys(note for state, step in finished for note in conditions_of(series.sweep, state, step)))


def conditions_among(all_series: list[Series]) -> list[str]:
    """Each note once. Where sweeps are compared, it begins with the sweeps that it holds for."""
    sweeps: dict[str, dict[str, None]] = {}
    for series in all_series:
        for note in conditions_of_series(series):
            sweeps.setdefault(note, {})[series.line.sweep] = None
    return [f"({listed(list(own))}) {note}" if any(own) else note for note, own in sweeps.items()]
