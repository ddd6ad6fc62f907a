"""Decides which sections, tables and figures a report contains.

The choice depends only on what each evaluation declares about its results, never on its name, so that plug-ins are
reported in the same way as built-in evaluations.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from orchestrator.report.class_tables import class_tables
from orchestrator.report.comparison import merged_results
from orchestrator.report.conditions import conditions_among
from orchestrator.report.configurations import Configuration
from orchestrator.report.convergence import convergence_plots
from orchestrator.report.costs import defence_plots, training_cost_plots
from orchestrator.report.curves import curve_plots
from orchestrator.report.estimates import PooledResult, grouped
from orchestrator.report.evaluation_tables import EvaluationTables
from orchestrator.report.galleries import gallery_plots
from orchestrator.report.headline import Headline
from orchestrator.report.palette import Palette
from orchestrator.report.pictures import mask_map_plots, picture_plots
from orchestrator.report.plots import Plot
from orchestrator.report.reference_tables import reference_tables
from orchestrator.report.setup_table import setup_table
from orchestrator.report.table import Table
from orchestrator.report.training_figures import training_plots
from orchestrator.report.tuning import tuning_plots, tuning_tables
from orchestrator.report.wording import upper_first
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.tuning.summary import study_summaries
from tasks.evaluations.declarations import Declarations


@dataclass
class Section:
    """One section of a report's page: a title, followed by tables, figures and notes."""

    title: str
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _evaluation_section(
    results: list[PooledResult],
    declared: Declarations,
    headline: Headline | None,
    intervals: bool,
    references: Collection[str],
) -> Section:
    """Build the report's section for one kind of evaluation, with all its tables and figures."""
    builder = EvaluationTables(results, declared, intervals)
    section = Section(
        upper_first(results[0].evaluation_name), [*reference_tables(builder, references), *builder.tables()]
    )
    if headline:
        by_class, notes = class_tables(headline)
        section.tables += by_class
        section.notes += notes
        section.plots += curve_plots(headline, declared)
        section.plots += convergence_plots(headline)
        if declared.keeps_misses:
            galleries, notes = gallery_plots(headline, builder.rankings[headline.name])
            section.plots += galleries
            section.notes += notes
        if declared.against_cost:
            section.plots += training_cost_plots(headline)
        section.plots += mask_map_plots(results, declared, headline.palette, headline.merits())
    section.plots += picture_plots(results, declared)
    return section


def _tuning_sections(sweeps: dict[str, OpenedSweep]) -> list[Section]:
    """Build a report section for each sweep that tuned hyperparameters."""
    sections = []
    for name, opened in sweeps.items():
        studies = study_summaries(opened.sweep, opened.states)
        if studies:
            title = f"Tuning of {name}" if len(sweeps) > 1 else "Tuning"
            plots = list(tuning_plots(opened.store, studies))
            sections.append(Section(title, tuning_tables(opened.sweep, studies), plots))
    return sections


def build_sections(sweeps: dict[str, OpenedSweep], intervals: bool, references: Collection[str] = ()) -> list[Section]:
    """Return the sections of a report on one or more sweeps, with tables built but figures not yet drawn.

    `references` holds the ids of any cells against which the others are to be tested.
    """
    results = merged_results(sweeps)
    warnings = [f"Warning about {name}: {note}" for name, opened in sweeps.items() for note in opened.notes]
    sections = [Section("Notes", notes=warnings + conditions_among(results)), *_tuning_sections(sweeps)]
    palette = Palette([result.config for result in results])
    merits: dict[Configuration, float] = {}  # from the first evaluation with results; they choose the training curves
    defended = []
    for kind, same_kind in grouped(results, lambda result: result.evaluation.kind).items():
        declared = same_kind[-1].sweep.declarations[kind]
        headline = Headline.of(same_kind, declared, palette)
        sections.append(_evaluation_section(same_kind, declared, headline, intervals, references))
        if headline and not merits:
            merits = headline.merits()
        if declared.against_passes:
            defended += same_kind
    sections.append(Section("Defences", plots=list(defence_plots(defended, palette))))
    sections.append(Section("Training", plots=list(training_plots(results, palette, merits))))
    if results:
        sections.append(Section("Set-up", [setup_table(results)]))
    return [section for section in sections if section.tables or section.plots or section.notes]
