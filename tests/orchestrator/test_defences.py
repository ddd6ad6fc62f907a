"""Tests of the defences in a sweep: shared views, models that they do not suit, saved models and refused settings."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch

import masksweep
from orchestrator.plan.loaded_cells import load_untrained
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.tally import run_chunk
from tasks.scoring.audit import Audit, AuditFailed
from tests.helpers import CNN, TINY, WINDOWED, command, plan_of, run_here, write_sweep
from tests.quick_report import write_quick_report

SHARING = [
    {"kind": "detect", "masks": 3, "threshold": [0.1, 0.5]},
    {"kind": "certify", "masks": 3, "inference": ["challenger", "majority"], "exhaustive": [False, True]},
    {"kind": "certify", "masks": 3, "patches": 2},
    {"kind": "smooth", "band": 8, "stride": [1, 4], "patch": ["5px", "3px"]},
]


@pytest.mark.parametrize("model", [TINY, CNN], ids=["vit", "cnn"])
def test_no_view_is_scored_twice_and_sharing_changes_no_row(here, model):
    (cell,) = plan_of(models=[model], strategies=None, evaluations=SHARING).cells
    loaded = load_untrained(cell, torch.device("cpu"))
    decoded = loaded.images.decode(np.arange(8))
    decoded.labels[:6] = loaded.model(Chunk(loaded, decoded).images)[:6].argmax(dim=1)

    def scored(step, chunk):
        before = step.evaluation.scorer(loaded).passes
        return run_chunk(step.evaluation, chunk, {}).rows, step.evaluation.scorer(loaded).passes - before

    alone = {step.title: scored(step, Chunk(loaded, decoded))[0] for step in cell.evaluations}
    for steps in (cell.evaluations, cell.evaluations[::-1]):
        chunk = Chunk(loaded, decoded)
        shared = {step.title: scored(step, chunk) for step in steps}
        assert all(rows.equals(alone[title]) for title, (rows, _) in shared.items())
        beyond_pairs = sum(passes - 45 for passes in alone["certify/5px/3x3/patches 2"]["passes"].to_pylist())
        assert sum(passes for _, passes in shared.values()) == 8 * (1 + 45 + 32) + beyond_pairs


def test_views_that_failed_their_audit_serve_no_other_evaluation(here, monkeypatch):
    checks, check = [], Audit.check

    def fails_on_the_second_chunk(self, plain):
        if self._views:
            checks.append(1)
            if len(checks) == 2:
                raise AuditFailed("AUDIT FAILED")
        check(self, plain)

    monkeypatch.setattr(Audit, "check", fails_on_the_second_chunk)
    evaluations = [{"kind": "certify", "masks": 3}, {"kind": "detect", "masks": 3, "threshold": 0.5}, "corner"]
    (state,) = run_here(strategies=None, evaluations=evaluations).states
    failed = [step.kind for step in state.record.evaluations if "AUDIT FAILED" in state.failures.get(step.id, "")]
    assert failed == ["certify", "detect", "detect"]
    assert len(state.manifests) == 4
    assert not list(here.glob("results/work/*"))


def test_a_model_that_cannot_drop_tokens_is_not_applicable_and_the_rest_runs(here):
    opened = run_here(
        models=[TINY, CNN],
        strategies=["plain", "rand"],
        train={"epochs": 1, "fill": "drop"},
        evaluations=[{"kind": "certify", "masks": 3, "fill": ["mean", "drop"]}],
    )
    assert {state.status for state in opened.states} == {"done"}
    idle = masksweep.results("s").query("status == 'not applicable'")
    assert idle[["model", "strategy", "fill"]].values.tolist() == [
        ["cnn", "plain", "drop"],
        ["cnn", "rand", "mean"],
        ["cnn", "rand", "drop"],
    ]
    assert set(idle["note"]) == {"only a plain ViT (timm's, a DINOv2, or a zero-shot model's) has tokens to drop"}
    assert "3 done, 1 not applicable" in command("status", "s").text
    assert "3 trainings" in command("plan", "s.yaml").text
    assert command("preview", "s.yaml").code == 0
    refused = command("save-model", "s", "--cell", "cnn,rand", "-o", "x")
    assert refused.code == 2
    assert "has no model" in refused.text


def test_masks_that_leave_no_window_are_not_applicable(here):
    (cell,) = plan_of(models=[WINDOWED], strategies=None, evaluations=[{"kind": "certify", "masks": [3, 6]}]).cells
    assert "can hide the whole image" in cell.evaluations[0].not_applicable
    assert cell.evaluations[1].id


EVERY_DEFENCE = [
    {"kind": "certify", "masks": 4, "fill": ["mean", "drop"], "inference": "challenger"},
    {"kind": "certify", "masks": 4, "patch": "0.2%", "shape": "any"},
    {"kind": "detect", "masks": 4, "threshold": 0.2},
    {"kind": "smooth", "band": 6, "stride": 2, "fill": "drop"},
]


@pytest.mark.heavy
@pytest.mark.parametrize("model", [TINY, WINDOWED | {"windows": "2x2", "local_blocks": 1}], ids=["vit", "windowed"])
def test_each_saved_defence_gives_the_sweeps_rows(here, model):
    train = {"unmasked_epochs": 12, "epochs": 2, "optimizer": "adamw", "lr": 5e-3, "batch_size": 32}
    sweep = dict(datasets=[{"name": "digits", "limit": {"train": 128, "eval": 8}}], models=[model], train=train)
    (state,) = run_here(**sweep, evaluations=EVERY_DEFENCE).states
    loaded = load_untrained(plan_of(file="other.yaml", **sweep).cells[0], torch.device("cpu"))
    chunk = Chunk(loaded, loaded.images.decode(np.arange(8)))
    assert len(state.record.evaluations) == (6 if model is TINY else 5)
    for number, step in enumerate(state.record.evaluations):
        folder = f"m{number}"
        assert command("save-model", "s", "--evaluation", step.title, "-o", folder).code == 0
        saved = masksweep.load_model(folder)
        rows = masksweep.rows("s", step.kind).query("step_id == @step.id")
        answers = rows["undefended"].mask(rows["alert"], -1) if step.kind == "detect" else rows["defended"]
        assert saved.defended(chunk.images).tolist() == answers.tolist()
        found = saved.defended.certify(chunk.images, chunk.labels)
        assert [verdict.certified for verdict in found] == rows["certified"].tolist()
        assert [verdict.passes for verdict in found] == rows["passes"].tolist()
        assert saved.config["certified_accuracy"] == pytest.approx(rows["certified"].mean())
    assert masksweep.load_model("s", evaluation="detect,rule=hicert").config["defence"]["rule"] == "hicert"
    assert "fits 2 of" in command("save-model", "s", "--evaluation", "detect,threshold=0.2", "-o", "x").text
    write_quick_report("out")
    assert (here / "out/figures/defences-digits.pdf").exists()
    if model is not TINY:
        with pytest.raises(TypeError, match="windows"):
            timm.create_model("local-dir:m0", pretrained=True)
        run_here(
            file=write_sweep(
                file="again.yaml", **sweep | {"models": ["./m0"]}, strategies=None, evaluations=EVERY_DEFENCE[:1]
            )
        )
        again, first = (masksweep.rows(name, "certify")[:8] for name in ("again", "s"))
        pd.testing.assert_frame_equal(again[["one_mask", "defended"]], first[["one_mask", "defended"]])


@pytest.mark.heavy
def test_a_cascade_is_saved_only_if_chosen_and_is_drawn_as_a_curve(here):
    train = {"unmasked_epochs": 6, "epochs": 1, "optimizer": "adamw", "lr": 5e-3}
    sweep = dict(datasets=[{"name": "digits", "limit": {"eval": 8}}], train=train, patch="3px")
    cascades = {"kind": "certify", "cascade": [0.3, "40%", 0.6]}
    run_here(**sweep, evaluations=[cascades, {"kind": "certify", "masks": 3, "positions": True}])
    assert masksweep.load_model("s").config["defence"] == {"patch": "3px", "masks": 3, "fill": "mean"}
    said = command("save-model", "s", "--evaluation", "cascade=0.4", "-o", "m").text
    assert "6x6 masks in a cascade at a confidence of 0.4" in " ".join(said.split())
    saved = masksweep.load_model("m")
    assert saved.config["defence"] == {"patch": "3px", "masks": 6, "cascade": 0.4, "fill": "mean"}
    loaded = load_untrained(plan_of(file="other.yaml", **sweep).cells[0], torch.device("cpu"))
    chunk = Chunk(loaded, loaded.images.decode(np.arange(8)))
    every_row = masksweep.rows("s")
    rows = every_row.query("title == 'certify/3px/6x6/cascade 0.4'")
    found = [[one.defended, one.certified, one.passes] for one in saved.defended.certify(chunk.images, chunk.labels)]
    assert found == rows[["defended", "certified", "passes"]].values.tolist()
    assert every_row["certified_positions"].notna().equals(every_row["positions"])
    assert command("export", "s", "--evaluation", "certify", "-o", "rows.parquet").code == 0

    write_quick_report("out")
    figure = (here / "out/figures/defences-digits.pdf").read_text()
    assert all(
        text in figure
        for text in (
            "'double masking, 6\u00d76 masks, cascade'",
            "'double masking, 3\u00d73",
            "'0.3'",
            "'0.4'",
            "'0.6'",
        )
    )
    (maps,) = (here / "out/figures").glob("*-tiny-positions.pdf")
    assert f"{every_row['certified_positions'].dropna()[:4].max():.1%}" in maps.read_text()


def test_plan_counts_a_view_as_its_share_of_a_pass(here):
    models = [WINDOWED, WINDOWED | {"name": "half", "local_blocks": 1}, WINDOWED | {"name": "same", "local_blocks": 2}]
    plan = plan_of(models=models, strategies=None, evaluations=[{"kind": "certify", "masks": 7}])
    local, half, same = (cell.evaluations[0] for cell in plan.cells)
    smooth = plan_of(evaluations=[{"kind": "smooth", "band": 8, "stride": 8, "fill": "drop"}]).cells[0].evaluations[0]
    assert smooth.passes / 12 == 1
    windows_left = 7 * 6 + 6 * 5 + 15 * 4
    assert (local.passes / 12, half.passes / 12) == (1, pytest.approx(1 + windows_left / 8 / 2))
    assert local.id == same.id != half.id
    assert local.title == "certify/5px/1x7/fill drop/asked 7"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": [CNN | {"windows": "2x2"}]}, "only a plain timm ViT"),
        ({"models": [TINY | {"windows": "3x1"}]}, "do not tile the model's 4x4"),
        ({"models": [TINY | {"local_blocks": 1}]}, "local_blocks needs windows"),
        ({"models": [WINDOWED | {"local_blocks": 3}]}, "from 0 to the model's 2 blocks"),
        ({"models": [WINDOWED], "strategies": ["rand_3x3"]}, "can hide the whole image"),
        ({"models": [WINDOWED], "strategies": ["greedy"]}, "in whole tokens or windows of 32x4 px"),
        ({"evaluations": [{"kind": "certify", "masks": 10, "patches": 2}]}, "over the limit of 600,000"),
        ({"evaluations": [{"kind": "certify", "patch": "0.01%", "shape": "any"}]}, "under a pixel"),
        ({"evaluations": [{"kind": "smooth", "band": 33}]}, "wider than the model's 32 px"),
        ({"strategies": [{"name": "band", "band": "40px"}]}, "wider than the model's 32 px"),
        ({"strategies": [{"name": "cutout", "size": 25}]}, "25 is not a side"),
        ({"evaluations": [{"kind": "attack", "rule": "hicert"}]}, "rule is a setting of defence: detect"),
        ({"evaluations": [{"kind": "attack", "defence": "smooth", "masks": 3}]}, "not of smooth"),
        ({"evaluations": [{"kind": "detect", "precision": "mixed"}]}, "precision cannot be 'mixed'"),
        ({"evaluations": [{"kind": "attack", "defence": "smooth", "fill": "mean"}]}, "Choose black or drop"),
        ({"evaluations": [{"kind": "certify", "cascade": 0.9, "precision": "mixed"}]}, "precision cannot be 'mixed'"),
        ({"evaluations": [{"kind": "certify", "cascade": 0.9, "masks": 4}]}, "4x4 has no coarser level"),
        ({"evaluations": [{"kind": "certify", "cascade": 0.9, "fill": "drop"}]}, "only 3x3 fit this model"),
        ({"evaluations": [{"kind": "certify", "cascade": 0.9, "shape": "any"}]}, "needs one grid of masks"),
        ({"evaluations": [{"kind": "certify", "cascade": 0}]}, "cascade must be above 0"),
        ({"evaluations": [{"kind": "certify", "cascade": 95}]}, "95 is not a share"),
        ({"evaluations": [{"kind": "certify", "cascade": True}]}, "is not a share"),
        ({"evaluations": [{"kind": "certify", "positions": True, "patches": 2}]}, "defined for one patch"),
        ({"evaluations": [{"kind": "attack", "positions": True}]}, "positions belongs to the evaluation certify"),
        ({"evaluations": [{"kind": "detect", "cascade": 0.9}]}, "unknown key 'cascade'"),
    ],
)
def test_refusals(here, changes, message):
    refused = command("plan", write_sweep(**changes))
    assert refused.code == 2
    assert "s.yaml:" in refused.text
    assert message in " ".join(refused.text.split())
