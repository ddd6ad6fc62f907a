"""`masksweep predict`, and the MLflow model's image files and `details`."""

import base64
import contextlib
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from PIL import Image
from sklearn.datasets import load_digits

import masksweep
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tasks.defences.predictions import predict_certified
from tasks.defences.saved_model import model_config
from tests.helpers import TINY, VIT_ARGS, command, lively, plan_of, run_here, write_folders
from tests.linear_model import write_linear_model
from tests.standin import StandIn

FIELDS = ["class_name", "label", "alert", "certified"]
DEFENCES = [
    {"kind": "certify", "masks": 4},
    {"kind": "detect", "masks": 4, "rule": "minority_reports", "threshold": 0.3},
    {"kind": "smooth", "band": 8},
]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A linear model of digits that is sometimes wrong, sometimes certified, and sometimes both."""
    digits = load_digits()
    with contextlib.chdir(folder := tmp_path_factory.mktemp("predict")):
        for number, (pixels, label) in enumerate(zip(digits.images[:360], digits.target, strict=False)):
            path = Path(f"d/{'val' if number < 60 else 'train'}/d{label}/{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((15 * pixels).astype(np.uint8)).save(path)
        train = {"epochs": 3, "optimizer": "adamw", "lr": 0.003}
        sweep = {"datasets": [{"name": "d", "path": "d"}], "models": [write_linear_model(folder)], "patch": "1px"}
        opened = run_here(folder, **sweep, train=train, evaluations=DEFENCES)
    return folder, opened


def predicted(folder, *arguments):
    done = command("predict", "s", *arguments, "--store", folder / "results", "-o", "p.csv")
    return done, pd.read_csv("p.csv", keep_default_na=False, na_values=[""])


@pytest.mark.parametrize("defence", ["certify", "detect", "smooth"])
def test_a_prediction_is_certified_exactly_if_the_image_would_be_for_that_label(here, swept, defence):
    folder, _ = swept
    done, table = predicted(folder, folder / "d/val", "--evaluation", defence)
    assert (done.code, len(table)) == (0, 60)
    assert f"{table['certified'].sum()} of 60 predictions certified" in done.text
    rows = masksweep.rows("s", defence, store=folder / "results")
    rows = rows.set_index(str(folder / "d/val") + "/" + rows["image"]).loc[table["image"]].reset_index(drop=True)
    answer = rows["undefended"].mask(rows["alert"], -1) if defence == "detect" else rows["defended"]
    assert table["label"].tolist() == answer.tolist()
    assert table["alert"].tolist() == (answer == -1).tolist()
    assert table["class_name"].fillna("d-1").tolist() == [f"d{label}" for label in answer]
    is_right = answer == rows["label"]
    assert table["certified"][is_right].tolist() == rows["certified"][is_right].tolist()
    assert not table["certified"][table["alert"]].any()
    assert defence != "certify" or 0 < table["certified"].sum() < 60
    assert defence != "detect" or table["alert"].any()


def test_the_truth_plays_no_part_and_an_accelerator_agrees(swept):
    folder, _ = swept
    saved = masksweep.load_model("s", store=folder / "results")
    inputs = [saved.transform_file(file.read_bytes()) for file in sorted(folder.glob("d/val/*/*.png"))]
    on_cpu = predict_certified(saved, inputs)
    tables = [verdict.table for verdict in saved.defended.certify(np.stack(inputs), [0] * 60, exhaustive=True)]
    assert [found["certified"] for found in on_cpu] == [len(np.unique(table)) == 1 for table in tables]
    with StandIn() as card:
        saved.defended.to(card.device)
        assert predict_certified(saved, inputs) == on_cpu


def test_a_file_that_cannot_be_read_costs_the_others_nothing(here, swept):
    folder, _ = swept
    Path("in/deep").mkdir(parents=True)
    shutil.copy(folder / "d/val/d0/0.png", "=good.png")
    Path("in/empty.jpg").touch()
    Path("in/.DS_Store").touch()
    Path("in/deep/cut.png").write_bytes(Path("=good.png").read_bytes()[:60])
    Image.fromarray(np.full((8, 8), 900, np.uint16)).save("in/twelve-bits.png")
    Image.merge("LA", [Image.new("L", (8, 8)), Image.open("=good.png")]).save("in/ink.png")
    done, table = predicted(folder, "=good.png", "in", "=good.png")
    assert done.code == 1
    assert table["image"].tolist() == [
        "'=good.png",
        "in/deep/cut.png",
        "in/empty.jpg",
        "in/ink.png",
        "in/twelve-bits.png",
    ]
    assert table["class_name"].tolist()[0] == "d0"
    assert table["label"][1:].isna().all()
    for cause in (
        "cut.png: it cannot be read",
        "not an image",
        "alpha channel",
        "reach only 900",
        "4 unreadable files",
    ):
        assert cause in done.text


def test_a_saved_folder_prints_a_table_and_mistakes_are_refused(here, swept):
    folder, _ = swept
    command("save-model", "s", "--store", folder / "results", "-o", "saved")
    image = folder / "d/val/d0/0.png"
    printed = command("predict", "saved", image, "--trust-code").text
    assert [line.split()[1:4] for line in printed.splitlines() if line.startswith(str(image))] == [["d0", "0", "no"]]
    assert "a 1 px patch in the model's 16x16 px input cannot change the label" in printed
    Path("notes.csv").write_text("mine,too\n1,2\n")
    for arguments, message in [
        (["saved", "absent.png"], "there is no file or folder absent.png"),
        (["saved", "saved"], "saved holds no images"),
        ([folder / "d", image], "Give the model first"),
        (["saved", image, "--cell", "rand"], "holds one model"),
        (["saved", image, "--trust-code", "-o", "p.xlsx"], ".parquet or .csv"),
        (["saved", image, "--trust-code", "-o", "notes.csv"], "notes.csv exists"),
    ]:
        refused = command("predict", *arguments)
        assert (refused.code, message in refused.text) == (2, True), refused.text
    assert Path("notes.csv").read_text() == "mine,too\n1,2\n"


def test_an_imagenet_head_keeps_all_its_names_on_a_part_of_imagenet(here):
    model = lively(TINY["arch"], img_size=32, num_classes=1000, **VIT_ARGS)
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    data = {"name": "d", "path": write_folders("d", ["val"], ["n01443537", "n01484850"])}
    plan = plan_of(datasets=[data], models=[TINY | {"weights": "w.safetensors"}], strategies=None)
    assert model_config(plan.cells[0].setup)["label_names"][:3] == ["n01440764", "n01443537", "n01484850"]


def test_mlflows_model_gives_the_commands_fields_for_files_in_any_form(here, swept, monkeypatch):
    folder, opened = swept
    _, expected = predicted(folder, folder / "d/val")
    mirror = sync_sweep(opened, Tracking(f"sqlite:///{here}/mlflow.db"))
    (logged,) = mirror.client.search_logged_models([mirror.experiment])
    monkeypatch.setenv("MASKSWEEP_TRUST_CODE", "1")
    model = mlflow.pyfunc.load_model(logged.artifact_location)
    files = [Path(image).read_bytes() for image in expected["image"]]
    texts = [base64.encodebytes(file).decode() for file in files]
    pixels = np.stack([np.asarray(Image.open(image).convert("RGB")) for image in expected["image"]])
    for images in (
        np.array(files, object),
        np.array(texts),
        pd.DataFrame({"image": texts}),
        pixels,
        pixels.astype(object),
    ):
        assert model.predict(images).tolist() == expected["label"].tolist()
    assert model.predict(np.array(files, object), {"details": True}).values.tolist() == expected[FIELDS].values.tolist()
    assert model.predict(pixels[:0], {"details": True}).columns.tolist() == FIELDS
    for bad, message in ((expected["image"][0], "not a path"), (b"text", "not an image"), ([[[0.5] * 3]], "uint8")):
        images = np.empty(2, object)
        images[:] = files[0], bad
        with pytest.raises(mlflow.MlflowException, match=f"image 1: .*{message}"):
            model.predict(images)
