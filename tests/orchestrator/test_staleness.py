"""A number is never served for other data, code, settings or images than those that it was computed from."""

import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import masksweep
from orchestrator.execute.training import train
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from orchestrator.tracking.background import BackgroundMirror
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import Mirror
from tasks.core.registry import UserCode
from tasks.data import preprocess
from tasks.data.preprocess import Preprocess
from tests.helpers import (
    command,
    open_cell,
    plan_of,
    run_here,
    step_ids,
    training_of,
    write_folders,
    write_image,
    write_sweep,
)


def write_parquet(colour):
    images = [write_image("one.png", colour + row).read_bytes() for row in range(4)]
    pq.write_table(pa.table({"image": images, "label": [0, 1, 0, 1]}), "d.parquet")


@pytest.mark.parametrize("case", ["overwritten", "training image", "emptied and skipped", "parquet", "parquet later"])
def test_images_that_change_after_planning_are_noticed_and_nothing_is_kept(here, case):
    write_folders("d"), write_parquet(0)
    data = {"name": "d", "path": "d.parquet" if "parquet" in case else "d", "on_corrupt": "skip"}
    replica = open_cell(plan_of(datasets=[data], strategies=["rand"] if "training" in case else None))
    if case == "parquet later":
        replica.evaluations.loaded()
    write_parquet(9), write_image("d/train/cat/1.png", 99), write_image("d/val/cat/0.png", 99)
    if "emptied" in case:
        (here / "d/val/cat/0.png").write_bytes(b"")
    with pytest.raises(masksweep.InputError, match="has changed since the sweep was planned"):
        if "training" in case:
            train(replica.cell, checkpoint_seconds=300)
        else:
            replica.evaluations.evaluate(replica.cell.missing_steps(), iter(range(9)).__next__)
    assert not replica.store.files.names("steps")
    assert not replica.store.files.names("work")


FILES = {
    "nets/__init__.py": "",
    "nets/small.py": "from torch import nn\n\ndef make(num_classes):\n    from .parts import act\n"
    "    return nn.Sequential(nn.Flatten(), act(), nn.Linear(3072, num_classes))\n",
    "nets/parts.py": "from nets.acts import *\n",
    "nets/acts.py": "from torch.nn import ReLU as act\n",
    "nets/unused.py": "",
    "plugin.py": "import importlib, masksweep, more\namount = importlib.import_module('levels').AMOUNT\n"
    "@masksweep.register\nclass Dim(masksweep.Occlusion):\n    kind = 'dim'\n"
    "    def occlude(self, chunk, repeat): return chunk.images * amount, {}\n",
    "levels.py": "AMOUNT = 0.5\n",
    "more.py": "import masksweep\n@masksweep.register\nclass Same(masksweep.Occlusion):\n    kind = 'same'\n"
    "    def occlude(self, chunk, repeat): return chunk.images, {}\n",
}
OWN_CODE = {
    "plugins": ["plugin.py"],
    "models": [{"name": "m", "arch": "nets.small:make", "weights": "random", "image_size": 32}],
    "evaluations": ["dim", "same", {"kind": "certify", "masks": 2}],
}


@pytest.fixture
def own_code(here):
    (here / "nets").mkdir()
    for name, text in FILES.items():
        (here / name).write_text(text)


def test_editing_an_imported_module_redoes_the_steps_that_use_it(here, own_code):
    before = run_here(**OWN_CODE).states[0].record.step_ids
    steps_redone = {"nets/acts.py": [0, 1, 2, 3], "levels.py": [1], "more.py": [1, 2], "nets/unused.py": []}
    for edited, redone in steps_redone.items():
        (here / edited).write_text(FILES[edited] + "EDITED = True\n")
        assert (f"{edited} has changed since" in command("status", "s.yaml").text) == bool(redone), edited
        after = step_ids(plan_of(**OWN_CODE))
        assert [number for number in range(4) if before[number] != after[number]] == redone, edited
        (here / edited).write_text(FILES[edited])


def test_a_module_that_is_imported_by_a_computed_name_enters_the_ids(here):
    (here / "factory.py").write_text("def make(num_classes, name): return __import__(name).make(num_classes)\n")
    model = {"name": "m", "arch": "factory:make", "weights": "random", "image_size": 32, "args": {"name": "hidden_net"}}
    ids = []
    for edit in ("", "", "# edited"):
        (here / "hidden_net.py").write_text(
            f"import timm\nmake = lambda n: timm.create_model('test_resnet', num_classes=n)\n{edit}"
        )
        ids.append(step_ids(plan_of(models=[model]))[0])
    assert ids[0] == ids[1] != ids[2]


def test_a_worker_runs_the_modules_as_they_were_planned_without_seeing_them(here, own_code):
    expand(document := Document.read(write_sweep(**OWN_CODE)))
    shutil.rmtree("nets"), (here / "levels.py").write_text("raise SystemExit")
    UserCode("/elsewhere", document.plugins, document.modules).load()
    from nets.small import make

    assert isinstance(make(2)[1], torch.nn.ReLU)
    assert __import__("levels").__file__ == "/elsewhere/levels.py"


VERBS = [("status",), ("export", "-o", "rows.csv"), ("report",), ("save-model", "-o", "model"), ("sync",)]


def test_overrides_that_the_results_do_not_have_are_refused(here):
    run_here()
    causes = {"seeds=[2]": "no seed 2", "nonsense.key=1": "names no key", "train.lr=1": "this train"}
    for verb, *options in VERBS:
        for override, cause in causes.items():
            refused = command(verb, "s.yaml", override, *options)
            assert refused.code == 2, (verb, override)
            assert cause in refused.text, (verb, override)
    assert sorted(path.name for path in here.iterdir()) == ["results", "s.yaml"]


def test_overrides_select_seeds_and_may_repeat_the_runs(here):
    run_here(seeds=[0, 2], overrides=["train.lr=1e-2"])
    done = command("export", "s.yaml", "seeds=[2]", "train.lr=0.01", "resources.replicas=3", "-o", "rows.csv")
    assert done.code == 0
    assert "Warning" not in done.text
    assert set(pd.read_csv("rows.csv")["seed"]) == {2}
    assert command("save-model", "s.yaml", "seeds=2", "-o", "model").code == 0
    assert "latest run, which overrode train" in command("status", "s.yaml").text


def test_a_file_that_has_changed_since_it_ran_is_said_to(here):
    run_here()
    (here / "s.yaml").write_text("# only a comment\n" + (here / "s.yaml").read_text())
    assert "Warning" not in command("status", "s.yaml").text
    write_sweep(patch="6px")
    assert "s.yaml has changed since the sweep ran" in command("status", "s.yaml").text
    with pytest.warns(UserWarning, match="has changed"):
        assert set(masksweep.results("s.yaml")["patch_h"]) == {5}


def test_two_files_of_one_name_never_get_each_others_results(here, capsys):
    for folder, seed in (("a", 1), ("b", 2)):
        (here / folder).mkdir()
        run_here(file=write_sweep(folder, "sweep.yaml", seeds=seed))
    assert "were those of" in capsys.readouterr().out
    for read in (masksweep.results, masksweep.load_model):
        with pytest.raises(masksweep.InputError, match="those of another file, .*b/sweep.yaml"):
            read("a/sweep.yaml")
    assert set(masksweep.results("b/sweep.yaml")["seed"]) == {2}
    assert "training" not in command("prune").text
    shutil.copytree(here, copy := here.with_name(f"{here.name}-copy"))
    assert "Warning" not in command("status", copy / "b/sweep.yaml", "--store", copy / "results").text


@pytest.mark.heavy
def test_the_split_is_shown_everywhere(here):
    data = [{"name": "digits", "limit": 8}, {"name": "tuning", "kind": "digits", "limit": 8, "holdout": "10%"}]
    opened, splits = run_here(datasets=data, strategies=None), {"digits": "test", "tuning": "holdout"}
    for table in (masksweep.results("s"), masksweep.rows("s"), pd.read_parquet("results/sweeps/s/results.parquet")):
        assert dict(zip(table["dataset"], table["split"], strict=True)) == splits
    assert command("report", "s").code == 0
    for name in ("index.html", "tables/certify-certified-accuracy.tex"):
        assert (
            "digits (test split, 8 images) and tuning (holdout, 8 images)"
            in (here / "results/sweeps/s/report" / name).read_text()
        )
    mirror = Mirror(opened.store, opened.sweep, Tracking())
    runs = mirror.client.search_runs([mirror.experiment], "params.seed = '0'")
    assert {run.data.params["dataset"]: run.data.params["split"] for run in runs} == splits


def test_the_masks_really_used_are_recorded_and_shown(here):
    opened = run_here(
        strategies=None,
        patch="1px",
        datasets=[{"name": "digits", "limit": 2}],
        evaluations=[{"kind": "certify", "masks": [10, 8]}],
    )
    assert [step.title for step in opened.states[0].record.evaluations] == [
        "certify/1px/8x8/asked 10",
        "certify/1px/8x8",
    ]
    rows = masksweep.rows("s")
    assert rows[["masks", "mask_rows", "mask_columns"]].drop_duplicates().values.tolist() == [[10, 8, 8], [8, 8, 8]]
    assert "with 8x8 masks" in command("save-model", "s", "-o", "model").text


def test_every_level_of_an_axis_is_kept_and_named(here, monkeypatch):
    monkeypatch.setattr(BackgroundMirror, "finish", lambda *args: None)  # the report need not go to MLflow
    (here / "p.py").write_text(
        "import masksweep\n@masksweep.register\nclass Cap(masksweep.Occlusion):\n    kind = 'cap'\n"
        "    top: float | None = 0.5\n"
        "    def occlude(self, chunk, repeat): return chunk.images.clamp(-9, self.top), {}\n"
        "@masksweep.register\nclass Terse(Cap):\n    kind = 'terse'\n    def title(self): return 'terse'\n"
    )
    evaluations = [{"kind": kind, "top": [None, 0.5, 0.25]} for kind in ("cap", "terse")]
    steps = run_here(plugins=["p.py"], strategies=None, evaluations=evaluations).states[0].record.evaluations
    assert [step.title for step in steps[:3]] == [
        "cap/top none",
        "cap",
        "cap/top 0.25",
    ]  # metric keys are made of these
    assert len({step.title for step in steps}) == len(masksweep.results("s")) == 6
    assert command("report", "s").code == 0
    table = (here / "results/sweeps/s/report/tables/cap-accuracy.md").read_text()
    assert all(f"top {level}" in table for level in ("none", 0.5, 0.25))
    assert "default" not in table


def test_only_a_defence_that_was_certified_is_saved_as_one(here):
    patch = {"kind": "adversarial_patch", "patch": "12px", "steps": 1}
    run_here(evaluations=[{"kind": "certify", "masks": 3}, {"kind": "certify", "masks": 2, "patch": "7px"}, patch])
    assert masksweep.load_model("s").config["defence"] == {"patch": "5px", "masks": 3, "fill": "mean"}
    assert (
        "7 px patch with 2x2 masks. Certified accuracy" in command("save-model", "s", "--patch", "7px", "-o", "a").text
    )
    assert "NOT certified" in command("save-model", "s", "--patch", "12px", "-o", "b").text
    assert masksweep.load_model("b").config["certified_accuracy"] is None


def test_an_absurd_batch_size_takes_no_memory(here):
    training = training_of("recall", batch_size=10**9, epochs=1)
    tracemalloc.start()
    training.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 << 20


@pytest.mark.parametrize("size", [(224, 224), (32, 96)])
@pytest.mark.parametrize("turned", [False, True])
def test_a_very_long_image_gives_its_middle(monkeypatch, size, turned):
    def strip(length):
        pixels = np.random.default_rng(0).integers(256, size=(2, length, 3), dtype=np.uint8)
        return Image.fromarray(pixels.transpose(1, 0, 2) if turned else pixels)

    assert Preprocess().transform(size)(strip(60_000)).shape == (3, *size)
    whole = Preprocess().transform(size)(strip(301))
    monkeypatch.setattr(preprocess, "MAX_RESIZED_PIXELS", 0)
    assert (Preprocess().transform(size)(strip(301)).int() - whole).abs().max() <= 8  # half a pixel's shift at most
