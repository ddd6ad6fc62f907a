"""An evaluation's tables: methods down, and settings and data sets across, as in the papers."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from orchestrator.report.columns import Column, columns_of
from orchestrator.report.conditions import conditions_among, conditions_of_series
from orchestrator.report.estimates import Line, Series, grouped, short_names
from orchestrator.report.ranking import Ranking, rank, ranks_models, rivals_among
from orchestrator.report.table import NAME, Table, TableEntry, capital, in_digits, listed, names, slug, titled
from orchestrator.results.conditions import drawbacks_of
from orchestrator.store.states import NOT_APPLICABLE
from tasks.core.values import Columns
from tasks.evaluations.declarations import PERCENT, Declarations
from tasks.evaluations.published import PUBLISHED

_MARKS = {NOT_APPLICABLE: "n/a", "excluded": "\u2013"}
_SEARCH = "Search passes"


def images_of(all_series: list[Series]) -> str:
    """As in: digits (test split, 360 images)."""
    described = []
    for dataset, own in grouped(all_series, lambda series: series.line.dataset).items():
        steps = [manifest.result["metrics"] for series in own for manifest in series.manifests.values()]
        counts = sorted({max(metric["n"] for metric in metrics) for metrics in steps if metrics})
        splits = dict.fromkeys(series.split for series in own if series.split)
        facts = [{"all": "no split", "holdout": "holdout"}.get(split, f"{split} split") for split in splits]
        facts += [f"{' to '.join(dict.fromkeys(f'{n:,}' for n in (counts[0], counts[-1])))} images"] if counts else []
        described.append(f"{dataset} ({', '.join(facts)})" if facts else dataset)
    return listed(described)


def _row_of(line: Line) -> Line:
    return replace(line, dataset="")


class EvaluationTables:
    """For the series of one kind of evaluation."""

    def __init__(self, all_series: list[Series], declared: Declarations, intervals: bool = True) -> None:
        self.all_series, self.declared, self.intervals = all_series, declared, intervals
        self.kind, self.across_models = all_series[0].step.kind, ranks_models(all_series)
        self.columns, self.shared = columns_of(all_series, declared)
        self.metrics = declared.in_order(metric for series in all_series for metric in series.metrics)
        sweeps = {series.line.sweep: series.sweep for series in all_series}
        self.excluded = {
            Line(cell["dataset"], cell["model"], cell["strategy"], "", name)
            for name, sweep in sweeps.items()
            for cell in sweep.excluded
        }
        self.conditions = conditions_among(all_series)
        self.rankings = {metric: list(self._rankings(metric)) for metric in self.metrics}
        self._unpaired = [metric for metric, found in self.rankings.items() if not all(one.tests for one in found)]

    def _rankings(self, metric: str) -> Iterator[Ranking]:
        better = self.declared.metric(metric).better
        for column in self.columns if better else ():
            for rivals in rivals_among([s for s in column.series if metric in s.metrics], self.across_models):
                yield from [rank(rivals, metric, better == "lower")] if len(rivals) > 1 else ()

    def _rows(self) -> dict[Line, list[Series]]:
        rows = grouped(self.all_series, lambda series: _row_of(series.line))
        present = {replace(row, variant="") for row in rows}
        rows |= {row: [] for row in sorted(map(_row_of, self.excluded), key=str) if row not in present}
        return {row: rows[row] for own in grouped(rows, lambda row: (row.sweep, row.model)).values() for row in own}

    def _entry(self, series: Series, metric: str, best: set[Series], tied: set[Series]) -> tuple[TableEntry, Columns]:
        estimate, cited, about = series.estimate(metric), series.published(metric), self.declared.metric(metric)
        published = f"published {cited.percent:g}" if cited else ""
        record: Columns = series.line.columns | {"evaluation": series.step.title, "metric": metric}
        record |= {
            "status": series.status,
            "split": series.split,
            "search_passes": series.training_mean("search_passes"),
        }
        record |= {"published": round(cited.percent / 100, 6)} if cited else {}
        if estimate is None:
            status = NOT_APPLICABLE if series.manifests else series.status
            return TableEntry(_MARKS.get(status, status), slug(status), published=published), record | {
                "status": status
            }
        text, detail = in_digits(estimate.value, about), ""
        if estimate.spread is not None:
            text += f" \u00b1{in_digits(estimate.spread, about)}"
        if self.intervals and estimate.low is not None and estimate.high is not None:
            detail = f"[{in_digits(estimate.low, about)}, {in_digits(estimate.high, about)}]"
        entry = TableEntry(text + "\u2020" * series.partial, detail=detail, published=published)
        entry = replace(entry, mark="best" if series in best else "tied" if series in tied else "")
        note = {"note": " ".join(conditions_of_series(series))}
        return entry, record | vars(estimate) | {"best_or_tied": series in tied, "best": series in best} | note

    def _absent(self, row: Line, own: list[Series], column: Column, metric: str) -> tuple[TableEntry, Columns]:
        line = replace(row, dataset=column.dataset)
        applies = all(series.status != NOT_APPLICABLE for series in own if series.line == line)
        status = "excluded" if replace(line, variant="") in self.excluded or (row.sweep and applies) else NOT_APPLICABLE
        record = line.columns | {"evaluation": column.series[0].step.title, "metric": metric, "status": status}
        return TableEntry(_MARKS[status], slug(status)), record

    def _drawbacks(self, shown: Collection[str]) -> Iterator[str]:
        """How far each metric ranges that the shown ones must not be read without, such as a detector's alert rate."""
        for metric in drawbacks_of(self.declared, shown):
            about = self.declared.metric(metric)
            if values := [found.value for series in self.all_series if (found := series.estimate(metric))]:
                ends = dict.fromkeys(in_digits(value, about) for value in (min(values), max(values)))
                yield f"{capital(titled(about))} of these results: {' to '.join(ends)}."

    def _table(self, name: str, what: str, metrics: dict[str, str]) -> Table:
        """`metrics` has a heading for each."""
        header: list[tuple[str, ...]] = [("Sweep",), ("Model",), ("Strategy",), (_SEARCH,)]
        for column in self.columns:
            alone = len(metrics) == 1 and column.headings
            header += [column.headings if alone else (*column.headings, heading) for heading in metrics.values()]
        table = Table(slug(name), "", header, conditions=[*self._drawbacks(metrics), *self.conditions])
        rankings = {metric: self.rankings.get(metric, []) for metric in metrics}
        best = {metric: {series for one in own for series in one.best} for metric, own in rankings.items()}
        tied = {metric: {series for one in own for series in one.best_or_tied} for metric, own in rankings.items()}
        level = {
            metric: {s for one in own if not one.best for s in one.best_or_tied} for metric, own in rankings.items()
        }
        in_columns = [{_row_of(series.line): series for series in column.series} for column in self.columns]
        for row, own in self._rows().items():
            passes = [value for series in own if (value := series.training_mean("search_passes")) is not None]
            entries = names(row.sweep, row.model, row.method)
            entries.append(TableEntry(f"{sum(passes) / len(passes):.1f}".removesuffix(".0") if passes else ""))
            for column, found in zip(self.columns, in_columns, strict=True):
                for metric in metrics:
                    if (series := found.get(row)) is None:
                        entry, record = self._absent(row, own, column, metric)
                    else:
                        entry, record = self._entry(series, metric, best[metric], tied[metric])
                    entries.append(replace(entry, mark="") if series in level[metric] else entry)
                    table.records.append(record)
            table.rows.append(entries)
        said = table.drop_repeated("Sweep", "Model", "Strategy", _SEARCH)
        whose = ", ".join(said[heading] for heading in ("Model", "Strategy") if heading in said)
        table.caption = f"{capital(what)}{f' of {whose}' * bool(whose)} on {images_of(self.all_series)}."
        table.caption += f" Evaluation: {', '.join([self.kind, *self.shared])}."
        table.note = " ".join(
            self._legend(table, said.get(_SEARCH), any(metric in self._unpaired for metric in metrics))
        )
        return table

    def _legend(self, table: Table, search_passes: str | None, unpaired: bool) -> Iterator[str]:
        entries = [entry for row in table.rows for entry in row if entry.state != NAME]
        among = "in a column" if self.across_models or ("Model",) not in table.header else "of a model in a column"
        papers = {series.sweep.published for series in self.all_series if any(map(series.published, self.metrics))}
        cited = listed(sorted(PUBLISHED[paper].citation for paper in papers if paper))
        sizes = max(len({series.patched_input for series in column.series}) for column in self.columns)
        mixed = any(series.step.columns.get("precision") == "mixed" for series in self.all_series)
        parts = {
            f"Search passes an image: {search_passes}.": search_passes not in (None, "0"),
            "Brackets: 95% Wilson interval over images.": any(e.detail for e in entries),
            "\u00b1: standard deviation over seeds.": any("\u00b1" in e.text for e in entries),
            "\u2020: some seeds are missing.": any("\u2020" in e.text for e in entries),
            f"Bold: the best {among}.": any(e.mark == "best" for e in entries),
            "Underlined: not told from the best by a paired test (Holm, 5%).": any(e.mark == "tied" for e in entries),
            "\u2013: not in the sweep.": any(e.state == "excluded" for e in entries),
            "Mixed: scored in half precision, with close calls scored again in float32.": mixed,
            "Rows scored on different images are not compared.": unpaired,
            "A patch is in pixels of the input, so models with other input sizes are not compared.": sizes > 1,
            f"Published figures are from {cited}, not measured here.": any(e.published for e in entries),
        }
        return (text for text, shown in parts.items() if shown)

    def _main_table(self, metrics: dict[str, str]) -> Table:
        labels = [self.declared.metric(metric) for metric in metrics]
        words = [
            about.short_label if heading.lower() in about.label else f"{heading.lower()} ({about.short_label})"
            for heading, about in zip(metrics.values(), labels, strict=True)
        ]
        return self._table(self.kind, listed(words) + titled(labels[-1]).removeprefix(labels[-1].short_label), metrics)

    def _test_table(self) -> Table | None:
        tests = [(metric, test) for metric, own in self.rankings.items() for one in own for test in one.tests]
        if not tests:
            return None
        lead = "Lead (points)" if all(self.declared.metric(metric).unit == PERCENT for metric, _ in tests) else "Lead"
        headings = ("Dataset", "Model", "Evaluation", "Metric", "Best", "Against", lead, "p", "Holm p")
        caption = f"Paired tests for {self.kind} on {images_of(self.all_series)}."
        table = Table(slug(f"{self.kind} paired tests"), caption, [(heading,) for heading in headings], folded=True)
        table.note = (
            "McNemar's exact test on the same images; a paired t-test on each image's mean where there are several "
            "seeds or repeats. The tests are about these trained models on new images, not about new seeds."
        )
        table.conditions = self.conditions
        lines = {series.line for series in self.all_series}
        called = (
            short_names(lines, ("sweep", "model", "method"))
            if self.across_models
            else {one: one.method for one in lines}
        )
        for metric, test in tests:
            line, about = test.best.line, self.declared.metric(metric)
            model = line.model if line.model == test.other.line.model else ""
            texts = dict(dataset=line.dataset, model=model, evaluation=test.best.condition, metric=metric)
            texts |= {"best": called[line], "against": called[test.other.line]}
            numbers = in_digits(test.lead, about), f"{test.p_value:.2g}", f"{test.adjusted:.2g}"
            table.rows.append(names(*(texts | {"metric": about.label}).values()) + list(map(TableEntry, numbers)))
            table.records.append(texts | {"lead": test.lead, "p": test.p_value, "holm_p": test.adjusted})
        table.drop_repeated("Dataset")
        table.state_repeated_once("Model", "Evaluation", "Metric")
        return table

    def __iter__(self) -> Iterator[Table]:
        """Any metrics that are declared to stand side by side; each metric alone, the headline first; the tests."""
        main = {metric: heading for metric, heading in self.declared.side_by_side.items() if metric in self.metrics}
        if main:
            yield self._main_table(main)
        for metric in self.metrics or [next(iter(self.declared.metrics), "results")]:
            about = self.declared.metric(metric)
            table = self._table(f"{self.kind} {metric}", titled(about), {metric: capital(about.label)})
            yield replace(table, folded=bool(main))
        if tests := self._test_table():
            yield tests
