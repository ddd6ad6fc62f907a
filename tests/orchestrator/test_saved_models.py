"""A saved model is the one that was certified, and its number keeps its conditions."""

import json
import os
import shutil
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from PIL import Image

import masksweep
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tasks.core import user_code
from tests.helpers import CNN, command, plan_of, run_here, step_ids, write_folders

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PLUG_IN = """
import masksweep, numpy as np

@masksweep.register
class Mine(masksweep.Evaluation):
    kind = "mine"
    patch: str = "5x5px"
    masks: int = 3
    fill: str = "mean"

    def run(self, chunk, prepared):
        return masksweep.Outcome({"ok": np.ones(len(chunk), bool)})

    def metrics(self, rows):
        return {"certified_accuracy": rows["ok"]}
"""


def saved(*options, folder="m"):
    done = command("save-model", "s", "-o", folder, *options)
    assert done.code == 0, done.text
    return " ".join(done.text.split())


def edit_map(change):
    path = Path("results/sweeps/s/sweep.json")
    change(sweep := json.loads(path.read_text()))
    path.write_text(json.dumps(sweep))


@pytest.mark.parametrize("guessed_by_the_map", [False, True])
def test_a_plug_ins_number_is_no_certificate(here, guessed_by_the_map):
    def guess(sweep):
        settings = {"patch": "5px", "masks": 3, "fill": "mean"}
        sweep["cells"][0]["evaluations"][0]["defence"] = {"settings": settings, "metric": "certified_accuracy"}

    (here / "p.py").write_text(PLUG_IN)
    run_here(plugins=["p.py"], strategies=None, evaluations=["mine", {"kind": "certify", "masks": 2}])
    if guessed_by_the_map:
        edit_map(guess)
    real = masksweep.results("s").query("evaluation == 'certify' and metric == 'certified_accuracy'")["value"].item()
    assert f"2x2 masks. Certified accuracy: {real:.1%}" in saved()
    assert "NOT certified" in saved("--masks", 3, folder="other")


def test_a_detectors_number_comes_with_its_promise_and_its_alerts(here):
    run_here(strategies=None, evaluations=[{"kind": "detect", "masks": 3, "rule": "hicert", "threshold": 0.8}])
    text = saved()
    assert "Certified detection accuracy" in text
    assert "12 images of digits (test) that are certified against a 5 px patch (correct label or alert)" in text
    assert "defended accuracy 0.0%" in text
    assert "alert rate 100.0%" in text
    assert "alert rate 100.0%" in " ".join(masksweep.load_model("m").config["certificate"])


def test_half_precision_is_called_empirical_and_gives_way_to_float32(here):
    run_here(strategies=None, evaluations=[{"kind": "certify", "masks": 2, "precision": ["mixed", "fp32"]}])
    assert "empirical" not in saved()
    assert "empirical: it was measured in mixed precision" in saved("--evaluation", "mixed", folder="mixed")


def test_a_candidates_number_is_said_to_be_on_the_holdout(here):
    digits = {"name": "digits", "holdout": "10%", "limit": {"train": 96, "eval": 12}}
    train = {"epochs": 2, "optimizer": "adamw", "batch_size": 16, "lr": [3e-3, 4e-3]}
    run_here(datasets=[digits], models=[CNN], train=train, tune={"scheduler": "none"})
    text = saved("--cell", "candidate=1")
    assert "(holdout)" in text
    assert "Tuning chose among its candidates on those very images" in text


def test_a_saved_model_takes_only_the_size_that_was_certified(here):
    run_here(models=[CNN], strategies=None)
    with pytest.raises(masksweep.InputError, match="defended for inputs of 32x32 px, and these are 64x64"):
        masksweep.load_model("s").defended(torch.zeros(1, 3, 64, 64))


@pytest.mark.parametrize(("exif", "turns"), [(None, True), (True, True), (False, False)])
@pytest.mark.parametrize("dataset", [{"name": "digits", "limit": 4}, {"name": "d", "path": "d"}])
def test_a_saved_model_turns_photographs_upright(here, dataset, exif, turns):
    write_folders("d")
    run_here(datasets=[dataset | {"exif": exif}], strategies=None)
    upright, tags = Image.open("d/val/cat/0.png"), Image.Exif()
    tags[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("phone.png", exif=tags)
    saved()
    transform = masksweep.load_model("m").transform
    assert torch.equal(transform(Image.open("phone.png")), transform(upright)) == turns


NETS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = torch.nn.Linear(3 * 32 * 32, num_classes)

    def forward(self, x):
        from saved_parts import squash
        return self.head(squash(torch.relu(x)).flatten(1))
"""
PARTS = "def squash(x):\n    return x * 2\n"
OWN = {"name": "own", "arch": "saved_nets:Net", "weights": "random", "image_size": 32}
EDITS = {"saved_nets.py": NETS.replace("relu", "tanh"), "saved_parts.py": PARTS.replace("2", "3")}


@pytest.fixture
def own_code(here):
    user_code.serve("", {})  # an earlier sweep's folder leaves the import path before any test saves that path
    (here / "saved_nets.py").write_text(NETS)
    (here / "saved_parts.py").write_text(PARTS)
    yield
    for name in ("saved_nets", "saved_parts"):
        sys.modules.pop(name, None)


def logits(*arguments, **options):
    return masksweep.load_model(*arguments, **options).model(IMAGES)


@pytest.mark.parametrize("file", EDITS)
@pytest.mark.parametrize("strategy", ["rand", "pretrained"])
def test_edited_code_is_refused_or_its_saved_copy_runs(here, own_code, file, strategy):
    run_here(models=[OWN], strategies=[strategy])
    saved()
    certified = logits("m")
    assert (here / "m/code" / file).read_text() == (here / file).read_text()
    (here / file).write_text(EDITS[file])
    plan_of(file="other.yaml", models=[OWN])  # which imports the edited module
    for where in ("m", "s"):
        with pytest.raises(masksweep.InputError, match=f"{file} has changed or is missing.*trust_code=True"):
            masksweep.load_model(where)
        assert torch.equal(logits(where, trust_code=True), certified)
    assert not torch.equal(sys.modules["saved_nets"].Net(10).forward(IMAGES), certified)


def test_an_edited_saved_copy_never_runs(here, own_code):
    run_here(models=[OWN])
    saved()
    for folder in (here, here / "m/code"):
        (folder / "saved_nets.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(masksweep.InputError, match="holds no intact copy"):
        masksweep.load_model("m", trust_code=True)


def test_code_on_the_import_path_enters_the_ids_and_the_saved_model(here, own_code, monkeypatch):
    (here / "sweeps").mkdir()
    monkeypatch.syspath_prepend(here)
    before = step_ids(plan_of("sweeps", models=[OWN]))
    run_here("sweeps", models=[OWN], location="results")
    saved()
    assert sorted(os.listdir("m/code")) == sorted(EDITS)
    (here / "saved_parts.py").write_text(EDITS["saved_parts.py"])
    assert not set(before) & set(step_ids(plan_of("sweeps", models=[OWN])))


def test_a_plug_ins_imports_from_the_import_path_enter_its_ids(here, own_code, monkeypatch):
    (here / "sweeps").mkdir()
    (here / "sweeps/p.py").write_text(PLUG_IN + "import saved_parts\n")
    monkeypatch.syspath_prepend(here)
    sweep = {"plugins": ["p.py"], "strategies": None, "evaluations": ["mine"]}
    before = step_ids(plan_of("sweeps", **sweep))
    (here / "saved_parts.py").write_text(EDITS["saved_parts.py"])
    assert step_ids(plan_of("sweeps", **sweep)) != before


def test_an_older_map_is_checked_against_the_digests_that_it_has(here, own_code):
    def forget(sweep):
        for model in sweep["models"].values():
            del model["config"]["code"], model["config"]["decoding"]

    run_here(models=[OWN])
    certified = logits("s")
    assert masksweep.load_model("s").config["certified_accuracy"] is not None
    edit_map(forget)
    with pytest.warns(UserWarning, match="an earlier release"):
        assert torch.equal(logits("s"), certified)
    with pytest.warns(UserWarning):
        assert masksweep.load_model("s").config["certified_accuracy"] is None
    (here / "saved_nets.py").write_text(EDITS["saved_nets.py"])
    with pytest.warns(UserWarning), pytest.raises(masksweep.InputError, match="has changed or is missing"):
        masksweep.load_model("s")


def test_an_older_folder_without_a_record_of_its_code_loses_its_certificate(here, own_code):
    run_here(models=[OWN])
    saved()
    config = json.loads((here / "m/config.json").read_text())
    (here / "m/config.json").write_text(json.dumps({key: value for key, value in config.items() if key != "code"}))
    with pytest.warns(UserWarning, match="loaded without its certificate"):
        assert masksweep.load_model("m").config["certified_accuracy"] is None


def test_a_logged_model_checks_its_code_too(here, own_code, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{here}/results/mlflow.db")
    mirror = sync_sweep(run_here(models=[OWN]), Tracking(uri))
    (logged,) = mirror.client.search_logged_models([mirror.experiment])
    assert "that are certified against a 5 px patch" in logged.params["certificate"]
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    labels = mlflow.pyfunc.load_model(logged.model_uri).predict(images)
    shutil.move("saved_nets.py", "gone.py")
    with pytest.raises(masksweep.InputError, match="MASKSWEEP_TRUST_CODE=1"):
        mlflow.pyfunc.load_model(logged.model_uri)
    monkeypatch.setenv("MASKSWEEP_TRUST_CODE", "1")
    assert np.array_equal(mlflow.pyfunc.load_model(logged.model_uri).predict(images), labels)


READS_A_VARIABLE = """
import os
from torch import nn

def net(num_classes):
    activation = getattr(nn, os.environ["ACTIVATION"])()
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), activation, nn.Linear(8, num_classes))
"""


@pytest.fixture
def reads_a_variable(here, monkeypatch):
    monkeypatch.setenv("ACTIVATION", "ReLU")
    (here / "variable.py").write_text(READS_A_VARIABLE)
    run_here(models=[CNN | {"arch": "variable:net"}], strategies=None)


def test_a_model_that_computes_something_else_is_refused_though_its_code_is_the_same(reads_a_variable, monkeypatch):
    saved()
    assert masksweep.load_model("m").config["certificate"]
    monkeypatch.setenv("ACTIVATION", "Tanh")
    for source in ("m", "s"):
        with pytest.raises(masksweep.InputError, match="other logits than when it was certified"):
            masksweep.load_model(source)


def test_an_earlier_releases_certificate_of_a_users_own_model_is_not_saved(reads_a_variable):
    edit_map(lambda sweep: [model["config"].pop("decoding") for model in sweep["models"].values()])
    assert "NOT certified" in saved()
