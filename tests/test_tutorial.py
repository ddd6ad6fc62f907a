"""The tutorial works as written: its own files and commands are taken from the page and run in an empty folder."""

import re
import runpy
import shlex
from pathlib import Path

import masksweep
from tests.helpers import ROOT, command, without_ray

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M)
SET_UP = ("make", "source", "mkdir", "cd")  # the `here` fixture and the installed package stand in for these


def thin_out_the_images():
    """Delete most of the digits, so that the page's own sweep runs in a fraction of the time."""
    for split, keep_every in (("train", 2), ("val", 20)):
        for image in Path("images", split).glob("*/*.png"):
            if int(image.stem) % keep_every:
                image.unlink()


def run_line(line, capsys):
    """Run one line of a shell block in this process, and return what it printed."""
    program, *arguments = shlex.split(line, comments=True)
    if program in SET_UP:
        return ""
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
        return capsys.readouterr().out
    assert program == "masksweep"
    with without_ray():
        finished = command(*arguments)
    assert finished.code == 0, finished.text
    return finished.text


def follow_the_tutorial(capsys):
    """Save each block that opens with a file's name, run each shell block, and return every command's output."""
    printed = {}
    for language, block in BLOCKS:
        named = re.match(r"# (\S+\.(?:py|yaml))\n", block)
        if named:
            Path(named[1]).write_text(block)
        elif language == "sh":
            for line in block.splitlines():
                printed[line] = run_line(line, capsys)
                if line == "python make_images.py":
                    thin_out_the_images()
    return printed


def test_the_tutorial_gives_a_model_that_has_learnt_and_certifies(here, capsys):
    printed = follow_the_tutorial(capsys)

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
