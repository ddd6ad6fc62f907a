"""Builds the table of significance tests between the results of one kind of evaluation."""

from orchestrator.report.captions import describe_images
from orchestrator.report.conditions import conditions_among
from orchestrator.report.configurations import short_names
from orchestrator.report.estimates import PooledResult, with_row_name
from orchestrator.report.ranking import Ranking
from orchestrator.report.table import Table, TableEntry, name_entries
from orchestrator.report.wording import format_p_value, format_value, slug
from tasks.evaluations.declarations import PERCENT, Declarations


def paired_tests_table(
    results: list[PooledResult],
    declared: Declarations,
    rankings_by_metric: dict[str, list[Ranking]],
    across_models: bool,
) -> Table | None:
    """Build the table of significance tests of each best result against the others, if there are any tests."""
    tests = [
        (metric, test)
        for metric, rankings in rankings_by_metric.items()
        for ranking in rankings
        for test in ranking.tests
    ]
    if not tests:
        return None
    kind = results[0].evaluation.kind
    lead = "Lead (points)" if all(declared.metric(metric).unit == PERCENT for metric, _ in tests) else "Lead"
    headings = ("Dataset", "Model", "Evaluation", "Metric", "Best", "Compared with", lead, "p", "Adjusted p")
    caption = f"Paired significance tests for {results[0].evaluation_name} on {describe_images(results)}."
    table = Table(slug(f"{kind} paired tests"), caption, [(heading,) for heading in headings], folded=True)
    table.note = (
        "The test is McNemar's exact test on the same images or, with several seeds, repeats or a continuous metric, a "
        "paired t-test on each image's mean. Adjusted p: after Holm's correction. The tests ask whether these trained "
        "models differ on new images, not whether they would differ if trained with new seeds."
    )
    table.conditions = conditions_among(results)
    configs = {result.config for result in results}
    if across_models:
        names = short_names(configs, ("sweep", "model", "method"))
    else:
        names = {config: config.method for config in configs}
    for metric, test in tests:
        best, other = test.best.config, test.other.config
        about = declared.metric(metric)
        texts = {
            "dataset": best.dataset,
            "model": best.model if best.model == other.model else "",
            "evaluation": ", ".join(test.best.column_words()) or "default",
            "metric": metric,
            "best": with_row_name(names[best], test.best),
            "against": with_row_name(names[other], test.other),
        }
        shown = texts | {"metric": about.label}
        numbers = (format_value(test.lead, about), format_p_value(test.p_value), format_p_value(test.adjusted))
        table.rows.append([*name_entries(*shown.values()), *map(TableEntry, numbers)])
        table.records.append({**texts, "lead": test.lead, "p": test.p_value, "holm_p": test.adjusted})
    table.drop_constant_columns("Dataset")
    table.move_constants_to_caption("Model", "Evaluation", "Metric")
    return table
