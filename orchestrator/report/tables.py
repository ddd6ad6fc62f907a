"""The report's tables: methods down, and evaluations and data sets across, as in the papers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import TypeVar

from orchestrator.report.estimates import Comparison, Line, Series, compare, excluded_lines
from orchestrator.report.formats import Table, TableEntry, in_digits, slug, titled
from orchestrator.store.states import NOT_APPLICABLE
from orchestrator.store.sweep_map import SweepMap
from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Declarations, Metric
from tasks.evaluations.published import PUBLISHED

T = TypeVar("T")
K = TypeVar("K")
Column = tuple[str, str, str]  # group, heading, data set
_MARKS = {NOT_APPLICABLE: "n/a", "excluded": "\u2013"}


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def condition(series: Series) -> str:
    """The evaluation's title without its kind."""
    return ", ".join(series.settings()) or "default"


def _shared_settings(all_series: list[Series], declared: Declarations) -> list[str]:
    """The parts that every one of several conditions has, which a table states once, in its title."""
    titles = list({series.step.title: series.settings() for series in all_series}.values())
    if len(titles) < 2 or declared.column_groups:
        return []
    return [part for part in titles[0] if all(part in title for title in titles)]


def _column(series: Series, shared: list[str], declared: Declarations) -> Column:
    """The data set above and the settings below, unless the evaluation declares groups, as Table A1 has."""
    dataset, words = series.line.dataset, dict(series.step.parts)
    if declared.column_groups and words.keys() >= set(declared.column_groups):
        above, below = declared.column_groups
        return (
            ", ".join([f"{words[above]} {above}", *series.settings((above, below))]),
            f"{dataset}, {words[below]}",
            dataset,
        )
    return dataset, ", ".join(part for part in series.settings() if part not in shared) or "default", dataset


def _entry(series: Series, metric: str, declared: Metric, paper: str | None, bold: bool) -> tuple[TableEntry, Columns]:
    estimate, cited = series.estimate(metric), series.published(paper, metric)
    published = f"published {cited.percent:g}" if cited else ""
    record = vars(series.line) | {"evaluation": series.step.title, "metric": metric, "status": series.status}
    record |= {"split": series.split}
    record |= {"search_passes": series.training_mean("search_passes")} | (
        {"published": round(cited.percent / 100, 6)} if cited else {}
    )
    if estimate is None:
        status = NOT_APPLICABLE if series.manifests else series.status
        return TableEntry(_MARKS.get(status, status), slug(status), published=published), record | {"status": status}
    text, detail = in_digits(estimate.value, declared), ""
    if estimate.spread is not None:
        text += f" \u00b1{in_digits(estimate.spread, declared)}"
    if estimate.low is not None and estimate.high is not None:
        detail = f"[{in_digits(estimate.low, declared)}, {in_digits(estimate.high, declared)}]"
    entry = TableEntry(text + "\u2020" * series.partial, detail=detail, published=published, bold=bold)
    return entry, record | asdict(estimate) | {"best_or_tied": bold}


def _legend(table: Table, paper: str | None) -> str:
    entries = [entry for row in table.rows for entry in row if entry.state != "name"]
    parts = {
        "Brackets: 95% Wilson interval over images.": any(e.detail for e in entries),
        "\u00b1: standard deviation over seeds.": any("\u00b1" in e.text for e in entries),
        "\u2020: some seeds are missing.": any("\u2020" in e.text for e in entries),
        "Bold: a model's best strategy, and any that a paired test cannot tell from it (Holm-corrected, 5%).": any(
            e.bold for e in entries
        ),
        "\u2013: excluded from the sweep.": any(e.state == "excluded" for e in entries),
    }
    if paper and any(entry.published for entry in entries):
        parts[f"Published figures are from {PUBLISHED[paper].citation}, not measured here."] = True
    return " ".join(text for text, shown in parts.items() if shown)


def _metric_table(
    sweep: SweepMap, all_series: list[Series], declared: Declarations, metric: str, tests: list[tuple[str, Comparison]]
) -> Table:
    kind, excluded = all_series[0].step.kind, excluded_lines(sweep)
    about = declared.metric(metric)
    # A study that does not apply keeps its levels unresolved, so it heads a column only where nothing else does.
    applied = {series.line.dataset for series in all_series if series.status != NOT_APPLICABLE}
    heading = [s for s in all_series if s.status != NOT_APPLICABLE or s.line.dataset not in applied]
    shared = _shared_settings(heading, declared)
    by_column = grouped(heading, lambda series: _column(series, shared, declared))
    group_order = list(dict.fromkeys(column[0] for column in by_column))
    columns = sorted(by_column, key=lambda column: group_order.index(column[0]))
    tied: list[Series] = []
    unpaired = False
    for column in columns if about.better else ():
        for rivals in grouped(by_column[column], lambda series: series.line.model).values():
            best, comparisons = compare(rivals, metric, lowest_wins=about.better == "lower")
            tied += best
            unpaired |= not best and sum(metric in series.metrics for series in rivals) > 1
            tests += [(metric, comparison) for comparison in comparisons]

    rows = grouped(all_series, lambda series: (series.line.model, series.line.strategy, series.line.variant))
    present = {row[:2] for row in rows}
    rows |= {(model, strategy, ""): [] for _, model, strategy in sorted(excluded) if (model, strategy) not in present}
    models = list(dict.fromkeys(row[0] for row in rows))
    trained = any(state.record.training for series in all_series for state in series.states)
    header = [("", "Model"), ("", "Strategy")] + [("", "Search passes")] * trained + [column[:2] for column in columns]
    title = f"{', '.join([kind, *shared])}: {titled(about)}."
    table = Table(slug(f"{kind} {metric}"), title, header)
    for row in sorted(rows, key=lambda row: models.index(row[0])):
        entries = [TableEntry(row[0], "name"), TableEntry(f"{row[1]} {row[2]}".strip(), "name")]
        if trained:
            passes = [value for series in rows[row] if (value := series.training_mean("search_passes")) is not None]
            entries.append(TableEntry(f"{sum(passes) / len(passes):.1f}".removesuffix(".0") if passes else ""))
        found = {_column(series, shared, declared): series for series in rows[row]}
        for column in columns:
            if column in found:
                entry, record = _entry(found[column], metric, about, sweep.published, found[column] in tied)
            else:
                status = "excluded" if (column[2], *row[:2]) in excluded else NOT_APPLICABLE
                entry = TableEntry(_MARKS[status], slug(status))
                record = vars(Line(column[2], *row)) | {
                    "evaluation": by_column[column][0].step.title,
                    "metric": metric,
                    "status": status,
                }
            entries.append(entry)
            table.records.append(record)
        table.rows.append(entries)
    splits = dict.fromkeys(f"{series.line.dataset} ({series.split})" for series in all_series if series.split)
    notes = [f"Images: {', '.join(splits)}." if splits else "", _legend(table, sweep.published)]
    table.note = " ".join(filter(None, [*notes, unpaired * "Strategies scored on different images are not compared."]))
    return table


def _test_table(kind: str, declared: Declarations, tests: list[tuple[str, Comparison]]) -> Table:
    lead = "Lead (points)" if all(declared.metric(metric).unit == PERCENT for metric, _ in tests) else "Lead"
    headings = ("Dataset", "Model", "Evaluation", "Metric", "Best", "Against", lead, "p", "Holm p")
    note = (
        "McNemar's exact test on the same images; a paired t-test on each image's mean where there are several "
        "seeds or repeats. "
    )
    table = Table(slug(f"{kind} paired tests"), f"{kind}: paired tests.", [("", heading) for heading in headings])
    table.note = note + "The tests are about these trained models on new images, not about new seeds."
    for metric, test in tests:
        line = test.best.line
        names = dict(dataset=line.dataset, model=line.model, evaluation=condition(test.best), metric=metric)
        names |= {"best": line.method, "against": test.other.line.method}
        numbers = [
            TableEntry(in_digits(test.lead, declared.metric(metric))),
            TableEntry(f"{test.p_value:.2g}"),
            TableEntry(f"{test.adjusted:.2g}"),
        ]
        table.rows.append([TableEntry(name, "name") for name in names.values()] + numbers)
        table.records.append(names | {"lead": test.lead, "p": test.p_value, "holm_p": test.adjusted})
    return table


def tables_for(sweep: SweepMap, all_series: list[Series], declared: Declarations) -> Iterator[Table]:
    """For the series of one kind of evaluation: a table for each metric, the headline one first, then the tests."""
    measured = declared.in_order(metric for series in all_series for metric in series.metrics)
    tests: list[tuple[str, Comparison]] = []
    for metric in measured or [next(iter(declared.metrics), "results")]:
        yield _metric_table(sweep, all_series, declared, metric, tests)
    if tests:
        yield _test_table(all_series[0].step.kind, declared, tests)
