"""What goes into a report. It goes by what evaluations declare, never by their kinds."""

from dataclasses import dataclass, field

from orchestrator.report.changes import class_tables, gallery_plots
from orchestrator.report.conditions import conditions_among
from orchestrator.report.costs import defence_plots, training_cost_plots
from orchestrator.report.curves import Headline, curve_plots
from orchestrator.report.estimates import Line, Series, grouped
from orchestrator.report.joining import joined
from orchestrator.report.palette import Palette
from orchestrator.report.pictures import mask_map_plots, picture_plots
from orchestrator.report.plots import Plot
from orchestrator.report.searches import search_plots, search_tables
from orchestrator.report.setup import setup_table
from orchestrator.report.table import Table
from orchestrator.report.tables import EvaluationTables
from orchestrator.report.trainings import training_plots
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.searches import search_results
from tasks.evaluations.declarations import Declarations


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _evaluation(own: list[Series], declared: Declarations, headline: Headline | None, intervals: bool) -> Section:
    tables = EvaluationTables(own, declared, intervals)
    section = Section(tables.kind, list(tables))
    if headline:
        by_class, section.notes = class_tables(headline)
        section.tables += by_class
        section.plots += curve_plots(headline, declared)
        if declared.keeps_misses:
            galleries, notes = gallery_plots(headline, tables.rankings[headline.name])
            section.plots += galleries
            section.notes += notes
        section.plots += training_cost_plots(headline) if declared.against_cost else ()
        section.plots += mask_map_plots(own, declared, headline.palette, headline.merits())
    section.plots += picture_plots(own, declared)
    return section


def sections_of(sweeps: dict[str, OpenedSweep], intervals: bool) -> list[Section]:
    """The tables are whole, and no figure is drawn yet."""
    all_series = joined(sweeps)
    warnings = [f"Warning about {name}: {note}" for name, opened in sweeps.items() for note in opened.notes]
    sections = [Section("notes", notes=warnings + conditions_among(all_series))]
    for name, opened in sweeps.items():
        if searches := search_results(opened.sweep, opened.states):
            title = "search" + f" of {name}" * (len(sweeps) > 1)
            tables = search_tables(opened.sweep, searches)
            sections.append(Section(title, tables, list(search_plots(opened.store, searches))))
    palette, merits, defended = Palette([series.line for series in all_series]), dict[Line, float](), []
    for kind, own in grouped(all_series, lambda series: series.step.kind).items():
        declared = next(opened for opened in sweeps.values() if opened.sweep is own[-1].sweep).declarations(kind)
        headline = Headline.of(own, declared, palette)
        sections.append(_evaluation(own, declared, headline, intervals))
        merits = merits or (headline.merits() if headline else {})
        defended += own if declared.against_passes else []
    sections.append(Section("defences", plots=list(defence_plots(defended, palette))))
    sections.append(Section("training", plots=list(training_plots(all_series, palette, merits))))
    sections.append(Section("set-up", [setup_table(all_series)] if all_series else []))
    return [section for section in sections if section.tables or section.plots or section.notes]
