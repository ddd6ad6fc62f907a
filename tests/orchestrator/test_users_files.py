"""Commands that write into a user's folder replace and delete only what they wrote there."""

import os
import time
from pathlib import Path

import pytest

from tests.helpers import command, run_here, write_sweep

OWN = Path("tables/certify.tex")


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    """Two sweeps in one store."""
    folder = tmp_path_factory.mktemp("sweeps")
    run_here(folder, name="a", strategies=None)
    run_here(folder, name="b", strategies=None, evaluations=[{"kind": "patch_drop", "drop": 0.5}])
    return folder / "results"


@pytest.fixture
def report(sweeps, here, monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.background.BackgroundMirror.finish", lambda *args: None)
    return lambda name, *options: command("report", name, "--store", sweeps, "--figures", 0, *options)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def test_a_users_files_in_the_stores_report_folder_stay(report, sweeps):
    mine = [write(sweeps / "sweeps/a/report" / name) for name in ("my-notes.md", "tables/mine.tex")]
    assert [report("a").code, report("a", "-o", "paper").code, report("a").code] == [0, 0, 0]
    assert [path.read_text() for path in mine] == ["mine"] * 2


@pytest.mark.parametrize("name", ["index.html", OWN])
def test_a_file_in_the_way_is_refused_before_anything_is_written(report, name):
    write(Path("paper", name))
    before, refused = snapshot("paper"), report("a", "-o", "paper")
    assert refused.code == 2
    assert str(name) in refused.text
    assert snapshot("paper") == before


@pytest.mark.parametrize("has_a_record", [True, False])
def test_a_folder_takes_one_report_and_keeps_what_was_edited(report, sweeps, has_a_record):
    report("a", "-o", "paper")
    if not has_a_record:
        Path("paper/.masksweep-report.json").unlink()
    before = snapshot("paper")
    assert "holds the report of 'a'" in report("b", "-o", "paper").text
    assert "holds the report of 'a'" in command("compare", "a", "b", "--store", sweeps, "-o", "paper").text
    assert snapshot("paper") == before
    os.utime(write("paper" / OWN), (time.time() + 60,) * 2)
    assert "edited since" in report("a", "-o", "paper").text
    assert ("paper" / OWN).read_text() == "mine"
    ("paper" / OWN).unlink()
    assert report("a", "-o", "paper", "--no-intervals").code == 0
    assert "Wilson" not in Path("paper/tables/certify.md").read_text()


def test_figures_that_are_no_longer_drawn_go_unless_they_were_edited(report):
    report("a", "-o", "paper", "--figures", 1)
    (edited,) = map(write, Path("paper/figures").glob("*.pdf"))
    assert report("a", "-o", "paper").code == 0
    assert list(Path("paper/figures").iterdir()) == [edited]


def test_other_line_endings_are_no_edit(report):
    report("a", "-o", "paper")
    ("paper" / OWN).write_bytes(("paper" / OWN).read_bytes().replace(b"\n", b"\r\n"))
    assert report("a", "-o", "paper", "--no-intervals").code == 0


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_export_replaces_only_an_export(sweeps, here, name):
    def export():
        return command("export", "a", "--store", sweeps, "-o", name).code

    assert [export(), export()] == [0, 0]
    mine = write(name, "image,label\n1.png,cat\n")
    assert export() == 2
    assert mine.read_text() == "image,label\n1.png,cat\n"


def test_preview_replaces_only_its_own_pictures(here):
    assert [command("preview", write_sweep(patch=patch)).code for patch in ("5px", "9px")] == [0, 0]
    mine = write("preview/1-digits-tiny.png")
    assert command("preview", "s.yaml").code == 2
    assert mine.read_text() == "mine"


def test_init_leaves_a_schema_that_is_there(here):
    mine = write("masksweep.schema.json")
    assert "was left as it is" in command("init").text
    assert mine.read_text() == "mine"
