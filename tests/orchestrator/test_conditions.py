"""A number is shown with the conditions that it was measured under."""

import json
from pathlib import Path

import pandas as pd
import pytest
import timm
from safetensors.torch import save_file

from orchestrator.console.terminal import Terminal
from orchestrator.report.page import ReportOptions, write_report
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.run import summary
from tests.helpers import command, run_here, write_folders

ON_THE_SPLIT = "Dataset pets: evaluating on"
SKIPPED = [f"Dataset pets: skipped 1 unreadable image in {where}." for where in ("training", "the evaluation")]
DETECT = {"kind": "detect", "masks": 3, "rule": "hicert", "threshold": 1}


@pytest.fixture(scope="module")
def noted(tmp_path_factory):
    """A sweep with a note on its data and an unreadable image in each split, beside one with neither."""
    folder = tmp_path_factory.mktemp("noted")
    data = write_folders(folder / "data", splits=("train", "val", "test"), each=15)
    for split in ("train", "val"):
        (broken := data / split / "cat/0.png").write_bytes(broken.read_bytes()[:200])
    evaluations = [{"kind": "certify", "masks": 3, "precision": "mixed"}, DETECT]
    opened = run_here(folder, datasets=[{"name": "pets", "path": data, "on_corrupt": "skip"}], evaluations=evaluations)
    run_here(
        folder, name="other", datasets=[{"name": "digits", "holdout": "1%", "limit": 8}], strategies=["pretrained"]
    )
    options = "--store", opened.store, "--figures", 0
    assert command("compare", "s", "other", *options, "-o", folder / "both").code == 0
    write_report({"s": opened}, ReportOptions(folder / "out", True, 0), Terminal())
    return folder, opened


@pytest.mark.parametrize(
    "name", ["index.html", "tables/certify.tex", "tables/certify.md", "tables/certify.csv", "tables/detect.tex"]
)
@pytest.mark.parametrize("report", ["out", "both"])
def test_notes_and_skipped_images_stand_with_the_tables_in_every_format(noted, report, name):
    text = Path(noted[0], report, name).read_text()
    assert [note for note in (ON_THE_SPLIT, *SKIPPED) if note not in text] == []


def test_a_comparison_says_which_sweep_a_note_is_about(noted):
    assert f"(s) {SKIPPED[0]}" in Path(noted[0], "both/tables/certify.md").read_text()


def test_every_finished_row_of_the_results_has_the_notes(noted):
    (note,) = set(pd.read_parquet(noted[0] / "results/sweeps/s/results.parquet")["note"])
    assert note.startswith(ON_THE_SPLIT)
    assert note.endswith(" ".join(SKIPPED))


def test_a_detectors_tables_have_its_alert_rate_and_mixed_precision_is_explained(noted):
    tables = noted[0] / "out/tables"
    assert "| Alert rate |" in (tables / "detect.md").read_text()
    assert "Alert rate (%) of these results: 100.0." in (tables / "detect-certified-accuracy.md").read_text()
    assert "half precision" in (tables / "certify.md").read_text()


def test_the_digest_of_a_long_sweep_keeps_the_conditions(noted, monkeypatch, capsys):
    monkeypatch.setattr(summary, "MOST_ROWS", 0)
    for opened in OpenedSweep.all_in(str(noted[1].store)):
        summary.show_results(Terminal(), opened.sweep, opened.states)
    text = "".join(capsys.readouterr())
    assert [
        part for part in ("(alert rate 100.0%)", "digits (holdout)", ON_THE_SPLIT, *SKIPPED) if part not in text
    ] == []


def test_a_new_head_is_noted_and_a_map_without_notes_still_opens(here):
    model = {"name": "own", "arch": "test_resnet", "weights": "w.safetensors", "image_size": 32}
    save_file(timm.create_model("test_resnet", num_classes=3).state_dict(), "w.safetensors")
    opened = run_here(models=[model])
    note = "Model own on digits: the head of 3 outputs is replaced for training on 10 classes."
    assert note in opened.sweep.notes_on(opened.states[0].record)
    saved = json.loads((path := Path("results/sweeps/s/sweep.json")).read_text())
    path.write_text(json.dumps({key: value for key, value in saved.items() if key != "notes"}))
    assert OpenedSweep.named(opened.store, "s").sweep.notes_on(opened.states[0].record) == []
