"""`report --reference` and `--only`, and the paper's words in tables."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import masksweep
from tasks.core.statistics import paired_interval
from tasks.evaluations.declarations import TitlePart
from tasks.evaluations.phrases import phrase, setting_value
from tests.helpers import command, run_here
from tests.linear_model import write_linear_model

TABLE = "tables/certify-certified-accuracy-vs-reference"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    run_here(
        folder,
        datasets=[{"name": "digits", "limit": {"train": 300, "eval": 60}}],
        models=[write_linear_model(folder)],
        strategies=["plain", "rand", {"name": "A & B_1", "kind": "cutout", "size": "4px", "holes": [1, 2]}],
        seeds=[0, 1],
        patch="1px",
        train={"passes": 6000, "batch_size": 32, "optimizer": "adamw", "lr": [0.003, 0.01]},
    )
    return folder / "results"


def report(store, *options):
    return command("report", "s", "--store", store, "-o", "paper", "--figures", 0, *options)


def test_each_row_is_tested_against_the_reference_with_its_own_settings(here, store):
    assert report(store, "--reference", "plain").code == 0
    rows = masksweep.rows("s", store=store).fillna({"train_holes": 0})
    means = rows.pivot_table(values="certified", index="image", columns=["strategy", "train_lr", "train_holes"])
    found = pd.read_csv(f"paper/{TABLE}.csv").dropna(subset="difference")
    assert len(found) == 6
    for row in found.itertuples():
        settings = dict(word.split("=") for word in row.variant.split())
        own = means[row.strategy, float(settings["lr"]), float(settings.get("holes", 0))]
        test = stats.ttest_rel(own, means["plain", float(settings["lr"]), 0])
        assert (row.low, row.high, row.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
        assert row.difference == pytest.approx((row.low + row.high) / 2)
    assert found["holm_p"].min() == pytest.approx(min(6 * found["p"].min(), 1))


def test_a_part_names_the_setting_that_it_fixes_and_leaves_the_stores_page_alone(here, store):
    page = store / "sweeps/s/report/index.html"
    page.unlink(missing_ok=True)
    assert report(store, "--only", "plain,rand,lr=1e-2", "--reference", "plain").code == 0
    assert pd.read_csv(f"paper/{TABLE}.csv")[["strategy", "variant"]].values.tolist() == [
        ["plain", "lr=0.01"],
        ["rand", "lr=0.01"],
    ]
    caption = Path(f"paper/{TABLE}.md").read_text().splitlines()[0]
    assert caption == (
        "Certified accuracy (%) of linear with learning rate 0.01 on digits (test split, 60 images), compared with "
        "plain. Evaluation: double masking, 3\u00d73 masks, 1 px patch. Every strategy has the same budget of forward "
        "passes for search and training: 6,000."
    )
    assert not page.exists()
    assert report(store, "--only", "plain,lr=0.01", "--only", "rand,lr=0.003").code == 0
    assert "| Strategy | Learning rate |" in Path("paper/tables/certify.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reference", "plane"], "no cell has 'plane'. Did you mean 'plain'?"),
        (["--reference", "A & B_1"], "fits several cells"),
        (["--reference", "plain,rand"], "fits the strategies plain, rand"),
        (["--reference", "plain", "--only", "rand"], "within --only: no cell has 'plain'"),
        (["--reference", "plain", "--only", "plain"], "leaves none to test"),
        (["--only", "plain,holes=1"], "fits no cell"),
    ],
)
def test_a_choice_that_is_unclear_is_refused_before_anything_is_written(here, store, options, message):
    refused = report(store, *options)
    assert refused.code == 2
    assert message in " ".join(refused.text.split())
    assert not Path("paper").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_compiles_and_has_no_word_of_the_sweep_file(here, store):
    report(store, "--reference", "plain")
    tables = sorted(Path("paper/tables").glob("*.tex"))
    inputs = "".join(rf"\input{{{table}}}\clearpage" for table in tables)
    Path("p.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,adjustbox}}\begin{{document}}{inputs}\end{{document}}"
    )
    compiled = subprocess.run(["pdflatex", "-interaction=nonstopmode", "p.tex"], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stdout
    text = "".join(table.with_suffix(".md").read_text() for table in tables)
    assert not [word for word in ("lr=", "holes=", "3x3", "1px", "certify", "adamw") if word in text]


def test_the_interval_for_hits_and_misses_is_agresti_and_mins_and_covers_the_truth():
    first, second = np.array([1] + [0] * 7 + [1] + [0] * 12), np.array([0] + [1] * 7 + [1] + [0] * 12)
    assert paired_interval(first, second) == pytest.approx((-0.493, -0.029), abs=0.001)
    draws = np.random.default_rng(0).choice(4, size=(1000, 100), p=[0.3, 0.04, 0.01, 0.65])
    intervals = [paired_interval(1.0 * (row % 2), 1.0 * (row // 2)) for row in draws]
    assert np.mean([low <= 0.03 <= high for low, high in intervals]) > 0.94
    assert paired_interval(np.full(5, 0.5), np.zeros(5)) is None


def test_a_plug_ins_settings_keep_their_values_in_words():
    parts = [("patch", "16x64px"), ("steps", "steps 1"), ("blur_radius", "blur_radius a_b"), ("grid", "grid fine")]
    assert [phrase(TitlePart(*part)) for part in parts] == [
        "16\u00d764 px patch",
        "1 step",
        "blur radius a_b",
        "grid fine",
    ]
    assert list(map(setting_value, (0.10000001, 2e6, [16, 32], None))) == ["0.10000001", "2,000,000", "16, 32", "none"]


def test_an_unfinished_reference_is_not_replaced_and_unequal_recipes_are_not_called_equal(here):
    longer = {"name": "rand", "train": {"unmasked_epochs": 1, "drop_path": 0.1}}
    train = {"passes": 400, "batch_size": 16, "lr": [0.01, 0.1]}
    opened = run_here(strategies=["plain", longer], train=train, evaluations=["classify"])
    shutil.rmtree(here / "results/steps" / opened.sweep.cells[1].evaluations[0].id)
    assert report("results", "--reference", "plain").code == 0
    text = Path("paper/tables/classify-loss-vs-reference.md").read_text()
    rows = [
        [entry.strip(" *") for entry in line.split("|")[2:5]] for line in text.splitlines() if line.startswith("|")
    ][2:]
    assert (rows[0][2], rows[1][1], rows[3][::2]) == ("reference", "unfinished", ["0.1", "n/a"])
    assert "same budget" not in text
    assert "p: a paired t-test" in text
    setup = pd.read_csv("paper/tables/setup.csv").query("setting == 'train.drop_path'")
    assert setup[["for", "value"]].values.tolist() == [["plain", "the model's own"], ["rand", "0.1"]]
