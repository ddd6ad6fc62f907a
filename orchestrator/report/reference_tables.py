"""Builds the tables of `report --reference`, which test every other strategy against one, image by image."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from orchestrator.report.captions import describe_images, describe_training
from orchestrator.report.columns import Column
from orchestrator.report.configurations import settings_of
from orchestrator.report.estimates import PooledResult
from orchestrator.report.evaluation_tables import EvaluationTables, placeholder, value_text
from orchestrator.report.ranking import ALPHA
from orchestrator.report.rows import row_of
from orchestrator.report.table import Table, TableEntry
from orchestrator.report.wording import (
    format_difference,
    format_p_value,
    join_sentences,
    join_with_and,
    label_with_unit,
    slug,
    upper_first,
)
from orchestrator.store.states import NOT_APPLICABLE
from tasks.core.errors import InputError, some
from tasks.core.statistics import are_hits, holm, paired_interval, paired_p_value
from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Metric


class Difference(NamedTuple):
    """How far a result's mean is above that of its reference, on the same images."""

    reference: PooledResult
    value: float
    interval: tuple[float, float] | None
    p_value: float
    test: str
    adjusted: float = 1.0
    """The p-value after Holm's correction for all the tests in its column."""


def _reference_for(result: PooledResult, references: list[PooledResult]) -> PooledResult | None:
    """Choose a result's reference among those in its column: on the same images, and as like it as possible."""

    def is_comparable(other: PooledResult) -> bool:
        has_same_images = other.fingerprint in (None, result.fingerprint)  # None while it is unfinished
        has_same_size = other.patched_input_size == result.patched_input_size
        return has_same_images and has_same_size and other.row_name == result.row_name

    def traits(of: PooledResult) -> Columns:
        return {"model": of.config.model} | settings_of(of.states[0].record)

    candidates = list(filter(is_comparable, references))
    own = traits(result)
    for key in ["model", *(setting.key for candidate in candidates for setting in candidate.config.varied)]:
        candidates = [other for other in candidates if traits(other).get(key) == own.get(key)] or candidates
    if len(candidates) > 1:
        labels = some((f"'{candidate.states[0].record.label}'" for candidate in candidates), 4)
        raise InputError(
            f"--reference fits several cells that '{result.config}' could be tested against: {labels}. Add words from "
            "one of those labels, joined by commas."
        )
    return candidates[0] if candidates else None


def _differences(column: Column, metric: str, references: Collection[str]) -> dict[PooledResult, Difference]:
    """Test each result in a table column against its reference. `references` holds the reference cells' ids."""
    scored = [result for result in column.results if metric in result.metrics]
    # Unfinished references count too, so that no other one takes their place.
    candidates = [result for result in column.results if _is_reference(result, references)]
    found = {}
    for result in scored:
        reference = None if result in candidates else _reference_for(result, candidates)
        if reference is None or metric not in reference.metrics:
            continue
        own, other = (of.scores[metric].dropna() for of in (result, reference))
        if own.index.equals(other.index):
            pair = own.to_numpy(float), other.to_numpy(float)
            test = "McNemar's exact test" if are_hits(*pair) else "a paired t-test on each image's mean"
            lead = own.mean() - other.mean()
            found[result] = Difference(reference, lead, paired_interval(*pair), paired_p_value(*pair), test)
    adjusted = holm([difference.p_value for difference in found.values()]).tolist()
    return {result: found[result]._replace(adjusted=p_value) for result, p_value in zip(found, adjusted, strict=True)}


def _is_reference(result: PooledResult, references: Collection[str]) -> bool:
    return any(state.record.id in references for state in result.states)


def _difference_entries(difference: Difference, about: Metric, size: float) -> list[TableEntry]:
    """Return the entries for a difference and its p-value. `size` is the result's own value, for the decimals."""
    interval = ""
    if difference.interval:
        interval = f"[{', '.join(format_difference(end, about, size) for end in difference.interval)}]"
    text = format_difference(difference.value, about, size)
    return [
        TableEntry(text, detail=interval, mark="best" if difference.adjusted < ALPHA else ""),
        TableEntry(format_p_value(difference.adjusted)),
    ]


def _why_missing(result: PooledResult | None) -> str:
    """Return the status of a place in the table that has no value."""
    if result is None:
        return "excluded"
    return NOT_APPLICABLE if result.manifests else result.status


def _record(result: PooledResult, metric: str, difference: Difference | None) -> Columns:
    """Return the CSV row for one result."""
    estimate = result.estimate(metric)
    record: Columns = result.config.columns | {"evaluation": result.evaluation.title, "metric": metric}
    record["value"] = estimate and estimate.value
    if difference:
        low, high = difference.interval or (None, None)
        record |= {"reference": str(difference.reference.config), "difference": difference.value}
        record |= {"low": low, "high": high, "p": difference.p_value, "holm_p": difference.adjusted}
    return record


def _note(table: Table, about: Metric, used: list[tuple[PooledResult, Difference]]) -> str:
    """Explain a table's columns. `used` pairs each tested result with its difference."""
    unit = " in percentage points" if about.unit == PERCENT else ""
    tests = {difference.test for _, difference in used}
    others = dict.fromkeys(
        difference.reference.config.model
        for own, difference in used
        if own.config.model != difference.reference.config.model
        and own.config.strategy != difference.reference.config.strategy
    )
    texts = [entry.text for row in table.rows for entry in row]
    return join_sentences(
        f"Difference: from the reference{unit}, with its uncorrected 95% interval, paired by image.",
        f"p: {join_with_and(sorted(tests))}, after Holm's correction within the column.",
        "Both describe new images, not new seeds. Bold: p below 0.05.",
        "\u00b1: standard deviation over seeds." if any("\u00b1" in text for text in texts) else "",
        "\u2020: some seeds have not finished." if any("\u2020" in text for text in texts) else "",
        f"A model without a reference of its own is compared with {join_with_and(list(others))}." if others else "",
    )


def _table(builder: EvaluationTables, metric: str, references: Collection[str]) -> Table | None:
    about = builder.declared.metric(metric)
    tested = [_differences(column, metric, references) for column in builder.columns]
    used = [pair for differences in tested for pair in differences.items()]
    if not used:
        return None
    headings = upper_first(about.short_label), "Difference", "p"
    header = [*builder.rows.header, *((*column.headings, name) for column in builder.columns for name in headings)]
    table = Table(slug(f"{builder.kind} {metric} vs reference"), "", header, conditions=builder.conditions)
    by_row = [{row_of(result): result for result in column.results} for column in builder.columns]
    for row, in_row in builder.rows.results.items():
        if not in_row:
            continue
        entries = builder.rows.labels(row)
        for results, differences in zip(by_row, tested, strict=True):
            result = results.get(row)
            text = value_text(result, metric, about) if result else None
            if result is None or text is None:
                entries += [placeholder(_why_missing(result)), TableEntry(""), TableEntry("")]
                continue
            entries.append(TableEntry(text))
            if result in differences:
                entries += _difference_entries(differences[result], about, result.scores[metric].mean())
            else:
                word = "reference" if _is_reference(result, references) else "n/a"
                entries += [TableEntry(word, "not-applicable"), TableEntry("")]
            table.records.append(_record(result, metric, differences.get(result)))
        table.rows.append(entries)
    configs = [difference.reference.config for _, difference in used]
    has_one_strategy = len({result.config.strategy for result in builder.results}) == 1
    has_one_model = len({result.config.model for result in builder.results}) == 1
    names = [config.model if has_one_strategy and not has_one_model else config.strategy for config in configs]
    subject = upper_first(label_with_unit(about)) + builder.rows.drop_shared_labels(table)
    table.caption = join_sentences(
        f"{subject} on {describe_images(builder.results)}, compared with {join_with_and(list(dict.fromkeys(names)))}.",
        builder.evaluation_sentence,
        describe_training(builder.results),
    )
    table.note = _note(table, about, used)
    return table


def reference_tables(builder: EvaluationTables, references: Collection[str]) -> Iterator[Table]:
    """Yield a table of differences from the reference for each metric that can be ranked, the main one first."""
    ranked = [metric for metric in builder.metrics if builder.declared.metric(metric).better]
    for number, metric in enumerate(ranked):
        table = _table(builder, metric, references)
        if table:
            table.folded = number > 0
            yield table
