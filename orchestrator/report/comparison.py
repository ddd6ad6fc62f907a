"""Merges the results of several sweeps for `masksweep compare`.

Results share a table column if their images, settings and code are the same, whatever each sweep calls them.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from orchestrator.report.estimates import PooledResult, grouped, pool_seeds
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.results.series import code_digest_of
from tasks.evaluations.axes import settings_in
from tasks.evaluations.declarations import TitlePart


class _Dataset(NamedTuple):
    sweep: str
    name: str


def _same_image_groups(datasets: dict[_Dataset, list[PooledResult]]) -> Iterator[list[_Dataset]]:
    """Yield the groups of datasets, across sweeps, that consist of the same images.

    The images of a dataset with no finished result are unknown, so it joins the first dataset of the same name.
    """
    fingerprints = {
        dataset: next((result.fingerprint for result in results if result.fingerprint), None)
        for dataset, results in datasets.items()
    }
    first_by_name = {dataset.name: found for dataset, found in reversed(fingerprints.items()) if found}
    by_images = grouped(
        datasets, lambda dataset: fingerprints[dataset] or first_by_name.get(dataset.name, dataset.name)
    )
    for group in by_images.values():
        if len({dataset.sweep for dataset in group}) == len(group):
            yield group
        else:  # a sweep uses these images twice, preprocessed differently, so only the names tell them apart
            yield from grouped(group, lambda dataset: dataset.name).values()


def _unify_dataset_names(results: list[PooledResult]) -> None:
    """Rename datasets so that the same images have one name in every sweep, and no name has two meanings."""
    datasets = grouped(results, lambda result: _Dataset(result.config.sweep, result.config.dataset))
    groups = list(_same_image_groups(datasets))
    uses = Counter(group[0].name for group in groups)
    for group in groups:
        first = group[0]
        name = first.name if uses[first.name] == 1 else f"{first.name} of {first.sweep}"
        for dataset in group:
            for result in datasets[dataset]:
                result.config = replace(result.config, dataset=name)


def _unify_evaluation_labels(results: list[PooledResult]) -> None:
    """Give each evaluation the same label in all the sweeps that a report compares, changing `results` in place.

    Labels can differ because each sweep omits the settings that do not vary in it. The most detailed label is used, and
    any setting whose value differs between the results is added to it.
    """
    for same_title in grouped(results, lambda result: result.evaluation.title).values():
        parts = max((result.evaluation.parts for result in same_title), key=len)
        row = next((result.evaluation.row for result in same_title if result.evaluation.row), None)
        settings = [settings_in(result.evaluation.columns) for result in same_title]
        not_shown = [key for key in settings[0] if key not in dict(parts) and all(key in other for other in settings)]
        differing = [key for key in not_shown if len({repr(values[key]) for values in settings}) > 1]
        for result, values in zip(same_title, settings, strict=True):
            added = [TitlePart(key, f"{key} {values[key]}") for key in differing]
            result.evaluation = replace(result.evaluation, parts=parts + added, row=row)


def _separate_code_versions(results: list[PooledResult]) -> None:
    """Give each version of an evaluation's code a label of its own, so that their results are not compared.

    A plug-in that was edited between two sweeps may measure something else under the same name.
    """
    for same_kind in grouped(results, lambda result: result.evaluation.kind).values():
        codes = {result.config.sweep: code_digest_of(result.first_manifest) for result in same_kind if result.manifests}
        versions = grouped(codes, codes.__getitem__).values()
        if len(versions) <= 1:
            continue
        first_with_same_code = {sweep: sweeps[0] for sweeps in versions for sweep in sweeps}
        for result in same_kind:
            first = first_with_same_code.get(result.config.sweep, result.config.sweep)
            parts = [*result.evaluation.parts, TitlePart("code", f"code of {first}")]
            result.evaluation = replace(result.evaluation, parts=parts)


def merged_results(sweeps: dict[str, OpenedSweep]) -> list[PooledResult]:
    """Return the results of one or more sweeps, averaged over seeds and named consistently across the sweeps.

    The keys of `sweeps` are the names that the report uses for them.
    """
    is_comparison = len(sweeps) > 1
    results = []
    for name, opened in sweeps.items():
        for result in pool_seeds(opened.store, opened.sweep, opened.states):
            if is_comparison:
                result.config = replace(result.config, sweep=name)
            results.append(result)
    if is_comparison:
        _unify_dataset_names(results)
        _unify_evaluation_labels(results)
        _separate_code_versions(results)
    return results
