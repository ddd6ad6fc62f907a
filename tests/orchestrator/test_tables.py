"""What a report's tables say, and what they mark."""

import csv

import numpy as np
import pandas as pd
import pytest

import masksweep
from orchestrator.report.contents import build_sections
from orchestrator.report.estimates import PooledResult, pool_seeds
from orchestrator.report.formats import to_latex, to_markdown
from orchestrator.report.ranking import rank
from orchestrator.report.table import Table, TableEntry, name_entries
from tasks.evaluations.salient_drop import SalientDrop
from tests.helpers import CNN, TINY, command, run_here
from tests.linear_model import write_linear_model

KNOWN = """
import masksweep

@masksweep.register
class Known(masksweep.Evaluation):
    kind = "known"
    scale: int = 1

    def run(self, chunk, prepared):
        hits = {16: 40, 8: 38, 4: 10}[chunk.loaded.model.embed_dim] * self.scale
        return masksweep.Outcome({"hit": chunk.decoded.indices < hits})

    def metrics(self, rows):
        return {"accuracy": rows["hit"]}
"""


def tables_of(opened, intervals=True):
    return {table.name: table for section in build_sections({"s": opened}, intervals) for table in section.tables}


def texts(table):
    return [[entry.text for entry in row] for row in table.rows]


def of_width(width):
    return TINY | {"name": f"w{width}", "args": TINY["args"] | {"embed_dim": width}}


def test_the_best_is_bold_its_peers_are_underlined_and_zeros_are_neither(here):
    (here / "known.py").write_text(KNOWN)
    opened = run_here(
        plugins=["known.py"],
        datasets=[{"name": "digits", "limit": 50}],
        models=list(map(of_width, (16, 8, 4))),
        strategies=None,
        evaluations=[{"kind": "known", "scale": [1, 0]}],
    )
    table = tables_of(opened, intervals=False)["known-accuracy"]
    assert to_markdown(table).splitlines()[4:7] == [
        "| w16 | **80.0** | 0.0 |",
        "| w8 | <ins>76.0</ins> | 0.0 |",
        "| w4 | 20.0 | 0.0 |",
    ]
    assert "digits (test split, 50 images)" in table.caption
    assert "Wilson" not in table.note
    assert tables_of(opened)["known-accuracy"].rows[0][1].detail == "[67.0, 88.8]"


def test_holm_counts_every_pair_and_other_images_are_not_compared():
    def series(hits, first_image=0):
        made = type("Known", (PooledResult,), {"metrics": ["accuracy"]})(None, None, None, None)
        images = range(first_image, first_image + 100)
        made.scores = pd.DataFrame({"accuracy": 1.0 * (np.arange(100) < hits)}, index=images)
        return made

    far, best, near = series(50), series(80), series(77)
    ranking = rank([far, best, near], "accuracy")
    assert (ranking.best, ranking.best_or_tied) == ([best], [best, near])
    assert [test.adjusted for test in ranking.tests] == pytest.approx([2 * 0.5**3, 3 * 2 * 0.5**30])
    assert rank([far, best, near], "accuracy", lowest_wins=True).best == [far]
    assert not rank([best, series(50, first_image=1)], "accuracy").tests


def test_a_table_states_shared_settings_once_and_has_no_idle_column(here):
    corners = ["top_left", "top_right"]
    attention = {"kind": "attention", "under": "corner", "corner": corners}
    table = tables_of(run_here(models=[TINY, CNN], strategies=None, evaluations=[attention]))["attention-accuracy"]
    assert table.caption.endswith("Evaluation: attention, corner, black fill.")
    assert [column[-1] for column in table.header] == ["Model", "top left", "top right"]
    assert texts(table)[1] == ["cnn", "n/a", "n/a"]


def test_a_slash_in_a_setting_does_not_split_a_title():
    assert SalientDrop(drop=0.5, region="foreground", saliency="a/b").title().split("/")[-1] == "saliency a:b"


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    return run_here(
        folder,
        datasets=[{"name": "digits", "limit": {"train": 128, "eval": 20}}],
        models=[write_linear_model(folder)],
        seeds=[0, 1],
        train={"epochs": 4, "batch_size": 32, "optimizer": "adamw", "lr": [0.003, 0.01]},
        evaluations=[{"kind": "certify", "masks": 3, "patch": ["1px", "2px"]}],
    )


def test_only_seeds_are_pooled(grid):
    assert [len(result.manifests) for result in pool_seeds(grid.store, grid.sweep, grid.states)] == [2] * 4


def test_clean_and_certified_stand_side_by_side(grid):
    table, results = tables_of(grid)["certify"], masksweep.results("s", store=str(grid.store))
    assert table.header[1:] == [(f"{side} px patch", kind) for side in (1, 2) for kind in ("Clean", "Certified")]
    values = results.groupby(["train_lr", "patch_h", "metric"])["value"].mean()
    metrics = ("defended_accuracy", "certified_accuracy")
    assert [[text.split()[0] for text in row[1:]] for row in texts(table)] == [
        [f"{100 * values[lr, patch, metric]:.1f}" for patch in (1, 2) for metric in metrics] for lr in (0.003, 0.01)
    ]
    assert values.nunique() > 4


def test_accuracy_by_class_is_that_of_the_rows(grid):
    rows = masksweep.rows("s", store=str(grid.store)).query("patch_h == 2")
    expected = rows.groupby(["class_name", "train_lr"])["certified"].mean().unstack()
    table = tables_of(grid)["certify-by-class-digits-2px-3x3"]
    assert {row[0]: row[-2:] for row in texts(table)} == {
        name: [f"{100 * value:.1f}" for value in values] for name, values in expected.iterrows()
    }
    assert expected.to_numpy().any()


def test_the_set_up_gives_the_recipe(grid):
    recipe = {row[0]: row[-1] for row in texts(tables_of(grid)["setup"])}
    assert (
        recipe.items() >= {"learning rate": "0.003, 0.01", "optimiser": "AdamW", "epochs": "4", "seeds": "0, 1"}.items()
    )


def test_a_table_too_large_for_a_page_goes_on_in_further_floats():
    rows = [name_entries(f"row {r}") + [TableEntry(f"<{r}.{c}>") for c in range(30)] for r in range(60)]
    latex = to_latex(Table("t", "Caption.", [("Name",), *((f"c{c}",) for c in range(30))], rows), "tab:t")
    assert latex.count(r"\begin{table*}") == 6
    assert latex.count(r"\label{tab:t}") == 1
    assert all(latex.count(rf"\textless{{}}{r}.{c}\textgreater") == 1 for r in range(60) for c in range(30))


def records(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_compare_pairs_only_sweeps_that_share_their_images(here):
    (here / "known.py").write_text(KNOWN)
    for name, width, data in (("a", 16, {}), ("b", 4, {"name": "renamed"}), ("c", 8, {"split": "train"})):
        datasets = [{"name": "digits", "kind": "digits", "limit": 50} | data]
        sweep = {"plugins": ["known.py"], "strategies": None, "evaluations": ["known"]}
        run_here(name=name, datasets=datasets, models=[of_width(width)], **sweep)
    assert command("compare", "a", "b", "c", "-o", "out", "--figures", 1).code == 0
    done = [row for row in records(here / "out/tables/known-accuracy.csv") if row["status"] == "done"]
    assert [(row["sweep"], row["dataset"], row["value"]) for row in done] == [
        ("a", "digits of a", "0.8"),
        ("b", "digits of a", "0.2"),
        ("c", "digits of c", "0.76"),
    ]
    (test,) = records(here / "out/tables/known-paired-tests.csv")
    assert (test["best"], test["against"]) == ("a w16", "b w4")
    assert float(test["p"]) == pytest.approx(2 * 0.5**30)
    for arguments, cause in ((["a"], "two sweeps"), (["a", "a"], "named twice"), (["a", "b", "x=1"], "no overrides")):
        refused = command("compare", *arguments)
        assert refused.code == 2
        assert cause in refused.text


def test_compare_keeps_apart_other_preprocessing_and_other_code(here):
    (here / "known.py").write_text(KNOWN)
    full = {"name": "full", "kind": "digits", "limit": 50}
    cropped = full | {"name": "cropped", "preprocess": {"crop": 0.5}}
    sweep = {"plugins": ["known.py"], "strategies": None, "evaluations": ["known"]}
    run_here(name="\u03b1", datasets=[full, cropped], **sweep)
    run_here(name="\u03b2", datasets=[cropped], models=[of_width(4)], **sweep)
    (here / "known.py").write_text(KNOWN.replace("< hits", ">= hits"))
    run_here(name="\u03b3", datasets=[cropped], **sweep)
    for others in ("\u03b2", "\u03b3"):
        assert command("compare", "\u03b1", others, "--figures", 0).code == 0
    (tests,) = here.glob("results/comparisons/*/tables/known-paired-tests.csv")
    assert [(row["dataset"], row["against"]) for row in records(tests)] == [("cropped", "\u03b2 w4")]
    texts = [path.read_text() for path in here.glob("results/comparisons/*/tables/known-accuracy.tex")]
    assert sorted(r"code of $\gamma$" in text for text in texts) == [False, True]
    assert all(map(str.isascii, texts))


def test_compare_matches_a_data_set_without_results_by_its_name(here):
    run_here(name="a", strategies=None)
    unfinished = run_here(name="b", models=[CNN], strategies=None)
    unfinished.store.forget(unfinished.states[0].record.evaluations[0].id)
    assert command("compare", "a", "b", "-o", "out", "--figures", 0).code == 0
    rows = records(here / "out/tables/certify-certified-accuracy.csv")
    assert [(row["dataset"], row["status"]) for row in rows] == [("digits", "done"), ("digits", "unfinished")]


def test_one_patch_on_two_input_sizes_is_not_ranked(here):
    models = [TINY, TINY | {"name": "larger", "image_size": 64}]
    evaluations = [{"kind": "corner", "corner": "top_left"}, {"kind": "certify", "masks": 2}]
    tables = tables_of(run_here(models=models, strategies=None, evaluations=evaluations))
    assert "other input sizes" in tables["certify"].note
    assert "certify-paired-tests" not in tables
    assert "corner-paired-tests" in tables
    assert ["architecture's arguments", "all", "patch size 8; embed dim 16; depth 2; num heads 2"] in texts(
        tables["setup"]
    )
