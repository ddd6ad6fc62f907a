"""Several sweeps as one, for `compare`. Columns go by the images and the settings, whatever they are called."""

from dataclasses import replace

from orchestrator.report.estimates import Series, collect, grouped
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.series import code_of
from tasks.evaluations.axes import settings_in
from tasks.evaluations.declarations import TitlePart


def _name_datasets(all_series: list[Series]) -> None:
    """The same images get the first name that they have, and a name with several meanings gets its sweep's too."""
    sources = grouped(all_series, lambda series: (series.line.sweep, series.line.dataset))
    images = {key: next((s.fingerprint for s in own if s.fingerprint), None) for key, own in sources.items()}
    by_name = {name: found for (_, name), found in reversed(images.items()) if found}
    names: dict[tuple[str, str], tuple[str, str]] = {}
    named: dict[tuple[str, str], tuple[str, str]] = {}
    # One without results goes by its name. So do images that a sweep has twice, preprocessed otherwise.
    for fingerprint, keys in grouped(sources, lambda key: images[key] or by_name.get(key[1], key[1])).items():
        twice = len({sweep for sweep, _ in keys}) < len(keys)
        named |= {key: names.setdefault((fingerprint, key[1] * twice), key) for key in keys}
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


def _part_by_code(all_series: list[Series]) -> None:
    """A plug-in that was edited between two sweeps may measure something else under the same name."""
    for own in grouped(all_series, lambda series: series.step.kind).values():
        codes = {series.line.sweep: code_of(series.first) for series in own if series.manifests}
        sweeps = grouped(codes, codes.__getitem__)
        for series in own if len(sweeps) > 1 else ():
            first = sweeps[codes[name]][0] if (name := series.line.sweep) in codes else name
            series.step = replace(series.step, parts=[*series.step.parts, TitlePart("code", f"code of {first}")])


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
        _part_by_code(all_series)
    return all_series
