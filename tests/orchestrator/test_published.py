"""The papers' figures that a report prints beside ours."""

import itertools
import re
from types import SimpleNamespace

import pytest

from orchestrator.report.contents import build_sections
from orchestrator.report.estimates import Configuration, PooledResult
from orchestrator.report.formats import to_markdown
from orchestrator.store.sweep_map import EvaluationRecord
from tasks.evaluations.published_results import PUBLISHED
from tests.helpers import TINY, run_here


def printed_table(shared, paper, first_line):
    """The rows of one of a paper's tab-separated tables, from the line that starts so to the next blank one."""
    text = (shared / f"papers/{paper}-appendix.txt").read_text()
    return [line.split("\t") for line in text[text.index(f"\n{first_line}") + 1 :].split("\n\n")[0].splitlines()]


def cited(paper, table, *keys):
    return {tuple(f.where[key] for key in keys): f.percent for f in PUBLISHED[paper].figures if f.table == table}


def test_each_figure_of_table_a1_stands_where_the_paper_has_it(shared):
    _, header, *rows = printed_table(shared, "greedy-cutout", "\tMethod\t#passes\tMask set")
    datasets, printed = [name.lower().replace("-", "") for name in header[3:]], {}
    for _, method, _, *values in rows:
        strategy = re.sub(r" \$_\{(\d) .*", r"_\1x\1", method).removesuffix(" (Ours)")
        for masks, dataset, value in zip([3] * 5 + [6] * 5, datasets, values, strict=True):
            printed |= {} if value == "-" else {(strategy, masks, dataset): float(value)}
    assert cited("greedy-cutout", "Table A1", "strategy", "masks", "dataset") == printed
    assert len(printed) == 74


def test_each_figure_of_the_occlusion_tables_stands_where_the_paper_has_it(shared):
    for table, start, models in (("Table 6", "Block 1\t", ["vit-l", "deit-b"]), ("Table 7", "1\t0.14", ["resnet50"])):
        assert cited("vit-occlusion", table, "site", "model", "drop") == {
            (int(site.split()[-1]), *column): float(value)
            for site, *values in printed_table(shared, "vit-occlusion", start)
            for column, value in zip(itertools.product(models, (0.25, 0.5, 0.75)), values, strict=True)
        }
    (_, *corners), *rows = printed_table(shared, "vit-occlusion", "Models\ttop-right")
    assert cited("vit-occlusion", "Table 8", "model", "corner") == {
        (model.lower(), corner.replace("-", "_")): float(value)
        for model, *values in rows
        for corner, value in zip(corners, values, strict=True)
    }


def beside(model, strategy, **settings):
    step = EvaluationRecord(None, "certify", "", {"patch_h": 39, "patch_w": 39} | settings, None)
    sweep = SimpleNamespace(published="greedy-cutout")
    found = PooledResult(None, sweep, Configuration("imagenet", model, strategy, ""), step).published(
        "certified_accuracy"
    )
    return found and found.percent


def test_a_published_figure_is_found_by_its_settings():
    assert beside("vit-b", "greedy", masks=6) == 62.3


@pytest.mark.parametrize("other", [{}, {"fill": "drop"}, {"patches": 2}, {"train_fill": "drop"}, {"train_holes": 1}])
def test_a_published_figure_stands_only_beside_the_papers_method(other):
    assert beside("resnetv2", "cutout", masks=3, **other) == (None if other else 45.1)


def test_published_figures_are_labelled(here):
    data = [{"name": "imagenet", "kind": "digits", "limit": 4}]
    opened = run_here(
        datasets=data,
        models=[TINY | {"name": "resnet50"}],
        strategies=None,
        evaluations=["corner"],
        published="vit-occlusion",
    )
    tables = {table.name: table for section in build_sections({"s": opened}, True) for table in section.tables}
    text = to_markdown(tables["corner-accuracy"])
    assert "published 5.71" in text
    assert "2105.10497" in text
