"""Lists and ranges in a strategy, grids in a model's `args`, and `weights: {sweep: ...}` for a whole sweep."""

from pathlib import Path

import pytest

import masksweep
from orchestrator.report.contents import build_sections
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tests.helpers import TINY, VIT_ARGS, command, plan_of, run_here, step_ids, write_folders, write_sweep

MINE = """
import numpy as np
import masksweep

@masksweep.register
class Mine(masksweep.Strategy):
    kind = "mine"
    searches = False
    share: float = 0.5
    margin: int = 0
    corner: list[int] = [0, 0]

    def choose(self, batch):
        top, left = self.corner
        return np.tile([top, left, 32, round(32 * self.share)], (len(batch.images), 1, 1, 1))
"""
DEPTHS = TINY | {"args": VIT_ARGS | {"depth": {"grid": [1, 2]}}}
LEARNS = {
    "datasets": [{"name": "digits", "holdout": "20%", "limit": {"train": 200, "eval": 30}}],
    "train": {"passes": 3500, "batch_size": 16, "optimizer": "adamw", "lr": 5e-3},
    "evaluations": ["classify"],
}


@pytest.fixture
def mine(here):
    (here / "mine.py").write_text(MINE)
    return {"plugins": ["mine.py"]}


def labels(plan):
    return [cell.label.removeprefix("digits tiny ") for cell in plan.cells]


def test_each_value_is_the_cell_that_it_would_be_alone(mine):
    swept = plan_of(**mine, models=[DEPTHS], strategies=[{"name": "mine", "share": [0.25, 0.5]}])
    alone = [
        plan_of(
            **mine, models=[TINY | {"args": VIT_ARGS | {"depth": depth}}], strategies=[{"name": "mine", "share": share}]
        )
        for depth in (1, 2)
        for share in (0.25, 0.5)
    ]
    assert step_ids(swept) == [step for plan in alone for step in step_ids(plan)]
    assert labels(swept)[1] == "mine args.depth=1 share=0.5"


@pytest.mark.parametrize(
    ("corner", "expected"),
    [
        ([4, 8], ["mine"]),
        ([[4, 8], [0, 0]], ["mine corner=4-8", "mine corner=0-0"]),
        ({"grid": [[4, 8], [0, 0]]}, ["mine corner=4-8", "mine corner=0-0"]),
    ],
)
def test_a_setting_that_is_a_list_takes_a_list_as_one_value(mine, corner, expected):
    assert labels(plan_of(**mine, strategies=[{"name": "mine", "corner": corner}])) == expected


def test_a_strategys_setting_may_have_the_name_of_a_training_setting(mine):
    run_here(**mine, strategies=[{"name": "mine", "margin": [1, 2]}], train={"epochs": 1, "margin": 3})
    table = masksweep.results("s")
    assert set(zip(table["train_margin"], table["train_strategy_margin"], strict=True)) == {(3, 1), (3, 2)}


def test_swept_values_reach_the_results_the_report_mlflow_and_the_saved_model(mine, here):
    opened = run_here(**mine, models=[DEPTHS], strategies=[{"name": "mine", "share": [0.25, 0.5]}])
    grid = {(depth, share) for depth in (1, 2) for share in (0.25, 0.5)}
    table = masksweep.results("s")
    assert set(zip(table["args_depth"], table["train_share"], strict=True)) == grid

    sections = build_sections({"s": opened}, True)
    (main,) = (table for section in sections for table in section.tables if table.name == "certify")
    assert main.header[:3] == [("Depth",), ("Share",), ("Clean",)]
    assert {(int(row[0].text), float(row[1].text)) for row in main.shown_rows} == grid
    figures = {plot.name: plot for section in sections for plot in section.plots}
    for name, label in (("args-depth", "Depth"), ("train-share", "Share")):
        assert figures[f"certify-certified-accuracy-by-{name}"].draw().axes[0].get_xlabel() == label

    mirror = sync_sweep(opened, Tracking(f"sqlite:///{here}/results/mlflow.db"))
    params = [run.data.params for run in mirror.client.search_runs([mirror.experiment])]
    assert {(int(found["args_depth"]), float(found["train_share"])) for found in params} == grid
    assert [len(masksweep.load_model("s", f"depth={depth},share=0.5").model.blocks) for depth in (1, 2)] == [1, 2]


def test_tuning_gives_each_strategy_one_winner_over_all_that_varies(mine):
    strategies = [
        {"name": "mine", "share": {"uniform": [0.05, 0.3]}},
        {"name": "cutout", "holes": [1, 2], "size": "4px"},
    ]
    sweep = mine | LEARNS | {"models": [DEPTHS], "strategies": strategies, "tune": {"trials": 3}}
    cells = run_here(**sweep).sweep.cells
    drawn = [cell.train["share"] for cell in cells if cell.candidate and "share" in cell.train]
    assert len(set(drawn)) == 3
    assert all(0.05 <= share <= 0.3 for share in drawn)
    assert {cell.args["depth"] for cell in cells if cell.candidate} == {1, 2}
    winners = [cell for cell in cells if cell.candidate and cell.selected]
    tested = [cell for cell in cells if not cell.candidate]
    assert [cell.names["strategy"] for cell in tested] == ["mine", "cutout"]
    assert [(cell.training, cell.settings) for cell in tested] == [(cell.training, cell.settings) for cell in winners]
    assert "to do" not in command("plan", "s.yaml").text

    child = LEARNS | {"file": "child.yaml", "models": [{"name": "w", "weights": {"sweep": "s"}}]}
    (model, _) = plan_of(**child | {"datasets": [{"name": "digits", "limit": 30}]}).cells
    assert (model.names["model"], model.parent.training) == ("w mine", tested[0].training)
    with pytest.raises(masksweep.InputError, match="copies of the holdout on which .* won its tuning"):
        plan_of(**child)
    assert plan_of(**child, strategies=[strategies[1]], tune={}).studies  # tuning may use that holdout again


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategies": [{"name": "mine", "share": {"uniform": [0, 1]}}]}, "share is a range, which needs tune:"),
        ({"strategies": [{"name": "mine", "share": [0.5, "half"]}]}, "share: it should be a valid number"),
        ({"strategies": [{"name": "mine", "shar": [0.5, 1]}]}, "Did you mean 'share'?"),
        (
            {"strategies": [{"name": "cutout", "size": {"uniform": [1, 4]}}]},
            "'size' is not a setting that can be a range",
        ),
        ({"models": [TINY | {"args": {"depth": {"grid": []}}}]}, "grid is empty"),
        ({"models": [TINY | {"args": {key: {"grid": list(range(40))} for key in "ab"}}]}, "over the limit of 1,000"),
        ({"models": [TINY | {"args": {"depth": {"uniform": [1, 4]}}}], "tune": None}, "write {grid: [...]}"),
        ({"models": [TINY | {"args": {"depth": [1, 4]}}]}, "write {grid: [...]}"),
    ],
)
def test_a_mistake_is_refused_with_its_line(mine, changes, message):
    refused = command("plan", write_sweep(**mine, **changes))
    assert (refused.code, refused.text[:14]) == (2, "Error: s.yaml:")
    assert message in " ".join(refused.text.split())


def test_a_sweep_without_a_cell_stands_for_each_of_its_models(here):
    train = {"epochs": 1, "lr": 0.1}
    run_here(strategies=["pretrained", "plain", "rand"], seeds=[1, 2], train=train, evaluations=["classify"])
    winners = {"name": "winners", "weights": {"sweep": "s"}, "allow_chance": True}
    child = {"file": "child.yaml", "models": [winners], "strategies": None, "evaluations": ["classify"]}
    assert "no weights of its own for 'digits tiny pretrained seed=1'" in " ".join(plan_of(**child).notes)
    run_here(file=write_sweep(**child))

    def losses(sweep, by):
        return masksweep.results(sweep).query("metric == 'loss'").set_index([by, "seed"])["value"].to_dict()

    expected = {
        (f"winners {name}", seed): loss
        for (name, seed), loss in losses("s", "strategy").items()
        if name != "pretrained"
    }
    assert len(set(expected.values())) == 4
    assert losses("child", "model") == pytest.approx(expected)
    assert command("report", "child", "--reference", "plain", "--figures", 0, "-o", "paper").code == 0
    caption = Path("paper/tables/classify-loss-vs-reference.md").read_text().splitlines()[0]
    assert caption.startswith(
        "Cross-entropy loss (nats) on digits (test split, 12 images), compared with winners plain."
    )
    with_seeds = plan_of(**child, seeds=[0])
    assert [cell.names["model"] for cell in with_seeds.cells][:2] == ["winners plain seed-1", "winners plain seed-2"]


def test_with_the_same_datasets_each_model_stays_on_its_own(here):
    datasets = [
        {"name": name, "path": write_folders(name, classes=classes)} for name, classes in (("a", "xy"), ("b", "uv"))
    ]
    run_here(datasets=datasets, strategies=["plain", "rand"], evaluations=["classify"])
    child = {
        "file": "child.yaml",
        "datasets": datasets,
        "models": [{"name": "w", "weights": {"sweep": "s"}}],
        "strategies": None,
    }
    found = [(cell.label, cell.parent.label) for cell in plan_of(**child).cells]
    assert found == [
        (f"{name} w {how} pretrained", f"s: {name} tiny {how}") for name in "ab" for how in ("plain", "rand")
    ]
    assert len(plan_of(**child, exclude=[{"dataset": "a", "model": "w"}]).cells) == 2


def test_a_grids_candidates_keep_the_numbers_by_which_stored_studies_know_them(here):
    plan = plan_of(datasets=LEARNS["datasets"], train={"step_epochs": [1, 10, 2]}, tune={})
    assert [cell.training.recipe.step_epochs for cell in plan.cells if cell.candidate] == [1, 2, 10]
