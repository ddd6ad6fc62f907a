"""Builds an evaluation's results tables, with a row per model and strategy and a column per dataset and setting."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Literal

from orchestrator.report.captions import describe_images, describe_training
from orchestrator.report.columns import Column, arrange_columns
from orchestrator.report.conditions import conditions_among, conditions_of_result
from orchestrator.report.estimates import PooledResult
from orchestrator.report.paired_tests import paired_tests_table
from orchestrator.report.ranking import Ranking, comparable_groups, rank, ranks_across_models
from orchestrator.report.rows import DASH, Row, Rows, row_of
from orchestrator.report.table import NAME, Table, TableEntry
from orchestrator.report.wording import (
    format_beside,
    format_value,
    join_sentences,
    join_with_and,
    label_with_unit,
    slug,
    upper_first,
)
from orchestrator.results.conditions import drawbacks_of
from orchestrator.store.states import NOT_APPLICABLE
from tasks.core.values import Columns
from tasks.evaluations.declarations import Declarations, Metric
from tasks.evaluations.published_results import PUBLISHED

_PLACEHOLDERS = {NOT_APPLICABLE: "n/a", "excluded": DASH}
_SEARCH_PASSES = "Search passes"


def placeholder(status: str, published: str = "") -> TableEntry:
    """Return the entry for a place in a table that has no result, which says why not."""
    return TableEntry(_PLACEHOLDERS.get(status, status), slug(status), published=published)


def value_text(result: PooledResult, metric: str, about: Metric) -> str | None:
    """Return a metric's mean as a table prints it, with any spread over seeds, or None if the result lacks it."""
    estimate = result.estimate(metric)
    if estimate is None:
        return None
    text = format_value(estimate.value, about)
    if estimate.spread is not None:
        text += f" \u00b1{format_beside(estimate.spread, about, estimate.value)}"
    if result.lacks_seeds or estimate.seeds < len(result.manifests):
        text += "\u2020"
    return text


def _search_passes_entry(results: list[PooledResult]) -> TableEntry:
    """Return the table entry for the mean forward passes per image that the mask search used in training."""
    means = [result.training_mean("search_passes") for result in results]
    passes = [mean for mean in means if mean is not None]
    return TableEntry(f"{sum(passes) / len(passes):.1f}".removesuffix(".0") if passes else "")


def _is_worth_showing(result: PooledResult, metric: str, declared: Declarations) -> bool:
    """Tell whether a result's metric deserves a column. One that counts exceptions does only if there were any."""
    estimate = result.estimate(metric)
    return not declared.metric(metric).is_exception or bool(estimate and estimate.value)


def _notes_on_older_results(results: list[PooledResult], declared: Declarations) -> list[str]:
    """Return a note if some finished steps lack metrics that the evaluation has gained since they were stored."""
    always_recorded = {name for name, metric in declared.metrics.items() if metric.is_exception}
    steps = (manifest for result in results for manifest in result.manifests.values())
    if all(always_recorded <= manifest.metrics.keys() for manifest in steps):
        return []
    kind = results[0].evaluation.kind
    return [f"An earlier release stored some results without all of these metrics. --redo {kind} adds them."]


class _Standings:
    """Which results are the best on one metric, and which are not significantly worse, across a table's columns."""

    def __init__(self, rankings: list[Ranking]) -> None:
        self.best = {result for ranking in rankings for result in ranking.best}
        self.best_or_tied = {result for ranking in rankings for result in ranking.best_or_tied}
        self._all_equal = {result for ranking in rankings if not ranking.best for result in ranking.best_or_tied}

    def mark(self, result: PooledResult) -> Literal["best", "tied", ""]:
        """Return how to highlight a result in a table. Nothing is highlighted in a group whose results are equal."""
        if result in self.best:
            return "best"
        return "tied" if result in self.best_or_tied and result not in self._all_equal else ""


class EvaluationTables:
    """Builds all the tables for one kind of evaluation, such as certify, from its results."""

    def __init__(self, results: list[PooledResult], declared: Declarations, intervals: bool = True) -> None:
        self.results = results
        self.declared = declared
        self.intervals = intervals
        self.kind = results[0].evaluation.kind
        self.rows = Rows(results)
        self.across_models = ranks_across_models(results)
        self.columns, self.shared_settings = arrange_columns(results, declared)
        self.metrics = declared.in_order(
            metric for result in results for metric in result.metrics if _is_worth_showing(result, metric, declared)
        )
        self.conditions = _notes_on_older_results(results, declared) + conditions_among(results)
        self.rankings = {metric: list(self._rank(metric)) for metric in self.metrics}

    @property
    def evaluation_sentence(self) -> str:
        """The sentence of a caption that names the evaluation and the settings that all the columns share."""
        return f"Evaluation: {', '.join([self.results[0].evaluation_name, *self.shared_settings])}."

    def tables(self) -> Iterator[Table]:
        """Yield every report table for this kind of evaluation.

        First comes a table of the main metrics side by side, if the evaluation declares any. Then comes one table per
        metric, and last a table of significance tests between the results, if there are any tests.
        """
        main = {metric: heading for metric, heading in self.declared.side_by_side.items() if metric in self.metrics}
        if main:
            yield self._side_by_side_table(main)
        # With nothing finished, one table still shows each cell's status.
        for metric in self.metrics or [next(iter(self.declared.metrics), "results")]:
            about = self.declared.metric(metric)
            table = self._table(f"{self.kind} {metric}", label_with_unit(about), {metric: upper_first(about.label)})
            yield replace(table, folded=bool(main))
        tests = paired_tests_table(self.results, self.declared, self.rankings, self.across_models)
        if tests:
            yield tests

    def _rank(self, metric: str) -> Iterator[Ranking]:
        """Rank the comparable results in each table column, if the metric says whether higher or lower is better."""
        better = self.declared.metric(metric).better
        if not better:
            return
        for column in self.columns:
            with_metric = [result for result in column.results if metric in result.metrics]
            for rivals in comparable_groups(with_metric, self.across_models):
                if len(rivals) > 1:
                    yield rank(rivals, metric, lowest_wins=better == "lower")

    def _entry(self, result: PooledResult, metric: str, standings: _Standings) -> tuple[TableEntry, Columns]:
        """Return the printed table entry and the CSV row for one metric of one result."""
        record: Columns = {
            **result.config.columns,
            "evaluation": result.evaluation.title,
            "metric": metric,
            "status": result.status,
            "split": result.split,
            "search_passes": result.training_mean("search_passes"),
        }
        published = ""
        cited = result.published(metric)
        if cited:
            published = f"published {cited.percent:g}"
            record["published"] = round(cited.percent / 100, 6)
        estimate = result.estimate(metric)
        if estimate is None:
            status = NOT_APPLICABLE if result.manifests else result.status
            return placeholder(status, published), record | {"status": status}
        about = self.declared.metric(metric)
        text = value_text(result, metric, about) or ""
        interval = ""
        if self.intervals and estimate.low is not None and estimate.high is not None:
            interval = f"[{format_value(estimate.low, about)}, {format_value(estimate.high, about)}]"
        record |= vars(estimate)
        record["best_or_tied"] = result in standings.best_or_tied
        record["best"] = result in standings.best
        record["note"] = " ".join(conditions_of_result(result))
        return TableEntry(text, detail=interval, published=published, mark=standings.mark(result)), record

    def _missing_entry(
        self, row: Row, in_row: list[PooledResult], column: Column, metric: str
    ) -> tuple[TableEntry, Columns]:
        """Return the printed entry and the CSV row for a place in a table that has no result, saying why not."""
        config = replace(row.config, dataset=column.dataset)
        applies = all(result.status != NOT_APPLICABLE for result in in_row if result.config == config)
        was_not_asked_for = bool(config.sweep or row.name) and applies
        is_excluded = config.without_settings in self.rows.excluded or was_not_asked_for
        status = "excluded" if is_excluded else NOT_APPLICABLE
        title = column.results[0].evaluation.title
        return placeholder(status), {**config.columns, "evaluation": title, "metric": metric, "status": status}

    def _drawback_notes(self, shown: Collection[str]) -> Iterator[str]:
        """Yield a footnote for each downside of a defence, such as its alert rate, that a table has no column for.

        `shown` names the table's metrics. Each footnote gives the downside's lowest and highest value over all results.
        """
        for metric in drawbacks_of(self.declared, shown):
            about = self.declared.metric(metric)
            estimates = (result.estimate(metric) for result in self.results)
            values = [estimate.value for estimate in estimates if estimate]
            if values:
                ends = dict.fromkeys(format_value(value, about) for value in (min(values), max(values)))
                yield f"{upper_first(label_with_unit(about))} of these results: {' to '.join(ends)}."

    def _header(self, metrics: dict[str, str]) -> list[tuple[str, ...]]:
        header: list[tuple[str, ...]] = [*self.rows.header, (_SEARCH_PASSES,)]
        for column in self.columns:
            if len(metrics) == 1 and column.headings:
                header.append(column.headings)  # the caption names the metric
            else:
                header += [(*column.headings, heading) for heading in metrics.values()]
        return header

    def _table(self, name: str, subject: str, metrics: dict[str, str]) -> Table:
        """Build a results table with a row per model and strategy, and columns for each dataset and evaluation setting.

        Args:
            name: The name from which the table's file names are made.
            subject: The first words of the caption.
            metrics: The column heading of each metric to show, by the metric's name.
        """
        conditions = [*self._drawback_notes(metrics), *self.conditions]
        table = Table(slug(name), "", self._header(metrics), conditions=conditions)
        standings = {metric: _Standings(self.rankings.get(metric, [])) for metric in metrics}
        results_by_row = [{row_of(result): result for result in column.results} for column in self.columns]
        for row, in_row in self.rows.results.items():
            entries = [*self.rows.labels(row), _search_passes_entry(in_row)]
            for column, by_row in zip(self.columns, results_by_row, strict=True):
                result = by_row.get(row)
                for metric in metrics:
                    if result is None:
                        entry, record = self._missing_entry(row, in_row, column, metric)
                    else:
                        entry, record = self._entry(result, metric, standings[metric])
                    entries.append(entry)
                    table.records.append(record)
            table.rows.append(entries)
        subject += self.rows.drop_shared_labels(table)
        search_passes = table.drop_constant_columns(_SEARCH_PASSES).get(_SEARCH_PASSES)
        table.caption = join_sentences(
            f"{upper_first(subject)} on {describe_images(self.results)}.",
            self.evaluation_sentence,
            describe_training(self.results),
        )
        table.note = " ".join(self._legend(table, metrics, search_passes))
        return table

    def _legend(self, table: Table, metrics: Collection[str], constant_search_passes: str | None) -> Iterator[str]:
        """Yield a sentence to explain each symbol, highlight and caveat that occurs in a results table."""
        entries = [entry for row in table.rows for entry in row if entry.state != NAME]
        if self.declared.legend:
            yield self.declared.legend
        if (_SEARCH_PASSES,) in table.header:
            yield "Search passes: forward passes per image to choose its masks or patch in training."
        elif constant_search_passes not in (None, "0"):
            yield f"Forward passes per image to choose its masks in training: {constant_search_passes}."
        if any(entry.detail for entry in entries):
            yield "Brackets: 95% Wilson interval over images."
        if any("\u00b1" in entry.text for entry in entries):
            seeds = {len(result.manifests) for result in self.results if len(result.manifests) > 1}
            yield f"\u00b1: standard deviation over {f'{min(seeds)} seeds' if len(seeds) == 1 else 'seeds'}."
        if any("\u2020" in entry.text for entry in entries):
            yield "\u2020: some seeds have not finished, or lack this metric."
        if any(entry.mark == "best" for entry in entries):
            per_model = not self.across_models and ("Model",) in table.header
            yield "Bold: each model's best in the column." if per_model else "Bold: the best in the column."
        if any(entry.mark == "tied" for entry in entries):
            yield "Underlined: not significantly worse than the best (paired test, Holm's correction, 5% level)."
        if any(entry.state == "excluded" for entry in entries):
            yield "\u2013: not in the sweep."
        if any(result.evaluation.columns.get("precision") == "mixed" for result in self.results):
            yield "Mixed precision: scored in half precision, with close calls scored again in float32."
        if any(not ranking.tests for metric in metrics for ranking in self.rankings.get(metric, [])):
            yield "Rows scored on different images are not compared."
        if any(len({result.patched_input_size for result in column.results}) > 1 for column in self.columns):
            yield "Patch sizes are in input pixels, so a model is not compared with models of other input sizes."
        if any(entry.published for entry in entries):
            papers = {result.sweep.published for result in self.results if any(map(result.published, self.metrics))}
            citations = join_with_and(sorted(PUBLISHED[paper].citation for paper in papers if paper))
            yield f"Published figures are from {citations}, not measured here."

    def _side_by_side_table(self, metrics: dict[str, str]) -> Table:
        """Build the table that shows several metrics together, such as clean and certified accuracy."""
        if self.declared.subject:
            return self._table(self.kind, self.declared.subject, metrics)
        labels = []
        for metric, heading in metrics.items():
            about = self.declared.metric(metric)
            is_plain = heading.lower() in about.label
            labels.append(about.short_label if is_plain else f"{heading.lower()} ({about.short_label})")
        # The last metric supplies the ending that all share, as in "clean and certified" + " accuracy (%)".
        last = self.declared.metric(list(metrics)[-1])
        ending = label_with_unit(last).removeprefix(last.short_label)
        return self._table(self.kind, join_with_and(labels) + ending, metrics)
