"""The tutorial works as written: its own files and commands are taken from the page and run in an empty folder."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import masksweep
from tests.helpers import ROOT, command, without_ray

SET_UP = ("make", "source", "mkdir", "cd")  # the `here` fixture and the installed package stand in for these
SERVING = ("MLFLOW_TRACKING_URI=", "python ask.py")  # test_logged_models.py starts a real server
# Part 2 on a twentieth of its budget. So short a training certifies nothing, so its one candidate is scored unmasked.
SMALLER = {
    "passes: 1e5": "passes: 5e3",
    "trials: 4": "trials: 1, by: classify",
    "[2e-3, 3e-2]": "[2e-4, 4e-4]",
    "unmasked_epochs: 2\n": "unmasked_epochs: 4\n",
}


def thin_out_the_images():
    """Delete most of the digits, so that the page's own sweep runs in a fraction of the time."""
    for split, keep_every in (("train", 2), ("val", 20)):
        for image in Path("images", split).glob("*/*.png"):
            if int(image.stem) % keep_every:
                image.unlink()


def run_line(line, capsys, with_mlflow):
    """Run one line of a shell block in this process, and return what it printed."""
    program, *arguments = shlex.split(line, comments=True)
    if program in SET_UP or line.startswith(SERVING):
        return ""
    if program == "pdflatex":
        if not shutil.which(program):
            return ""
        return subprocess.run(
            [program, "-halt-on-error", *arguments], check=True, capture_output=True, text=True
        ).stdout
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
        return capsys.readouterr().out
    assert program == "masksweep"
    with without_ray(mlflow=with_mlflow):
        finished = command(*arguments)
    assert finished.code == 0, finished.text
    return finished.text


def follow_the_tutorial(page, capsys, with_mlflow=False):
    """Save each block that opens with a file's name, run each shell block, and return every command's output."""
    printed = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M):
        named = re.match(r"[#%] (\S+\.(?:py|yaml|tex))\n", block)
        if named:
            for written, smaller in SMALLER.items():
                block = block.replace(written, smaller)
            Path(named[1]).write_text(block)
        elif language == "sh":
            for line in block.splitlines():
                printed[line] = run_line(line, capsys, with_mlflow)
                if line == "python make_images.py":
                    thin_out_the_images()
    return printed


def test_the_tutorial_gives_a_model_that_certifies_and_then_takes_a_new_method_to_mlflow(here, capsys):
    printed = follow_the_tutorial("tutorial.md", capsys)

    table = masksweep.results("first").pivot(index="strategy", columns="metric", values="value")
    assert table["undefended_accuracy"].min() > 0.8
    assert table.loc["rand", "certified_accuracy"] > 0.15
    assert table.loc["rand", "certified_accuracy"] > table.loc["plain", "certified_accuracy"] + 0.1

    assert Path("results/sweeps/first/report/index.html").exists()
    saved = masksweep.load_model("my-model")
    assert saved.config["certified_accuracy"] == table.loc["rand", "certified_accuracy"]
    prediction, certified, with_patch = printed["python use_model.py"].splitlines()
    assert prediction == "Prediction: zero"
    if certified == "Certified: True":  # one image's verdict can differ between processors
        assert with_patch == "With a patch: zero"

    try:
        printed = follow_the_tutorial("tutorial-own-method.md", capsys, with_mlflow=True)
        served = mlflow.pyfunc.load_model("models:/my-method/1")
    finally:
        mlflow.set_tracking_uri(None)
    assert "undefined" not in [text for line, text in printed.items() if line.startswith("pdflatex")][-1]
    (difference,) = pd.read_csv("paper/tables/certify-certified-accuracy-vs-reference.csv")["difference"].dropna()
    tested = masksweep.results("method").query("split == 'val' and metric == 'certified_accuracy'")
    means = tested.groupby("strategy")["value"].mean()
    assert difference == pytest.approx(means["consistent"] - means["greedy"])
    sevens = pd.read_csv("sevens.csv")
    files = np.array([Path(image).read_bytes() for image in sevens["image"]], object)
    assert served.predict(files, {"details": True})["class_name"].tolist() == sevens["class_name"].tolist()
