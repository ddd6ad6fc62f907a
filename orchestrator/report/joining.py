"""Several sweeps as one, for `compare`. Columns go by the images and the settings, whatever they are called."""

from dataclasses import replace

from orchestrator.report.estimates import Series, collect, grouped
from orchestrator.results.opened import OpenedSweep
from tasks.evaluations.axes import settings_in
from tasks.evaluations.declarations import TitlePart


def _name_datasets(all_series: list[Series]) -> None:
    """The same images get the first name that they have, and a name with several meanings gets its sweep's too."""
    sources = grouped(all_series, lambda series: (series.line.sweep, series.line.dataset))
    images = {key: next((s.fingerprint for s in own if s.fingerprint), str(key)) for key, own in sources.items()}
    names: dict[tuple[str, int], tuple[str, str]] = {}
    named = {}
    for sweep, own in grouped(sources, lambda key: key[0]).items():
        for fingerprint, keys in grouped(own, images.__getitem__).items():
            for copy, key in enumerate(keys):  # one sweep may have the same images twice, preprocessed otherwise
                named[key] = names.setdefault((fingerprint, copy), (sweep, key[1]))
    meanings = grouped(names.values(), lambda first: first[1])
    for key, (sweep, name) in named.items():
        for series in sources[key]:
            series.line = replace(series.line, dataset=name if len(meanings[name]) == 1 else f"{name} of {sweep}")


def _word_evaluations(all_series: list[Series]) -> None:
    """A sweep leaves out of its labels what does not vary in it, and a plug-in's title may leave out anything."""
    for own in grouped(all_series, lambda series: series.step.title).values():
        parts = max((series.step.parts for series in own), key=len)
        settings = [settings_in(series.step.columns) for series in own]
        shared = [key for key in settings[0] if key not in dict(parts) and all(key in one for one in settings)]
        hidden = [key for key in shared if len({repr(one[key]) for one in settings}) > 1]
        for series, values in zip(own, settings, strict=True):
            series.step = replace(series.step, parts=parts + [TitlePart(key, f"{key} {values[key]}") for key in hidden])


def joined(sweeps: dict[str, OpenedSweep]) -> list[Series]:
    """The keys are what the sweeps are called in the report."""
    all_series = []
    for name, opened in sweeps.items():
        for series in collect(opened.store, opened.sweep, opened.states):
            series.line = replace(series.line, sweep=name if len(sweeps) > 1 else "")
            all_series.append(series)
    if len(sweeps) > 1:
        _name_datasets(all_series)
        _word_evaluations(all_series)
    return all_series
