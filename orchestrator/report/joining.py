"""Several sweeps as one, for `compare`. Columns go by the images and the settings, whatever they are called."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from orchestrator.report.estimates import Series, collect, grouped
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.series import code_of
from tasks.evaluations.axes import settings_in
from tasks.evaluations.declarations import TitlePart


class _Dataset(NamedTuple):
    sweep: str
    name: str


def _alike(datasets: dict[_Dataset, list[Series]]) -> Iterator[list[_Dataset]]:
    """The groups that have the same images. One without results is taken for the first of its name that has some."""
    images = {one: next((s.fingerprint for s in own if s.fingerprint), None) for one, own in datasets.items()}
    by_name = {one.name: found for one, found in reversed(images.items()) if found}
    for same_images in grouped(datasets, lambda one: images[one] or by_name.get(one.name, one.name)).values():
        if len({one.sweep for one in same_images}) == len(same_images):
            yield same_images
        else:  # a sweep has them twice, preprocessed otherwise, so only the names tell which is which
            yield from grouped(same_images, lambda one: one.name).values()


def _name_datasets(all_series: list[Series]) -> None:
    """The same images get the first name that they have, and a name with several meanings gets its sweep's too."""
    datasets = grouped(all_series, lambda series: _Dataset(series.line.sweep, series.line.dataset))
    groups = list(_alike(datasets))
    meanings = Counter(group[0].name for group in groups)
    for group in groups:
        first = group[0]
        name = first.name if meanings[first.name] == 1 else f"{first.name} of {first.sweep}"
        for series in (series for one in group for series in datasets[one]):
            series.line = replace(series.line, dataset=name)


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
        alike = grouped(codes, codes.__getitem__).values()
        first_with_its_code = {sweep: sweeps[0] for sweeps in alike for sweep in sweeps}
        for series in own if len(alike) > 1 else ():
            first = first_with_its_code.get(series.line.sweep, series.line.sweep)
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
