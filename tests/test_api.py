"""The public Python API, and the examples in its docs."""

import ast
import inspect
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import masksweep
from tasks.evaluations.loaded_model import Chunk
from tests.fork_server import LAUNCHER, warm_python
from tests.helpers import CNN, ROOT, TINY, command, open_cell, plan_of, run_here, write_folders, write_sweep
from tests.processes import Launched


@pytest.mark.parametrize("name", masksweep.__all__)
def test_every_public_name_loads_and_is_documented(name):
    """The name must appear as code, so that an ordinary word such as "run" does not count."""
    docs = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/plugins.md").read_text()
    assert getattr(masksweep, name)
    assert re.search(rf"masksweep\.{name}\b|`{name}[`(]", docs)


def test_type_checkers_see_the_names_that_load():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(masksweep))) if isinstance(node, ast.ImportFrom)]
    assert {name.asname: node.module for node in imports for name in node.names if name.asname} == masksweep._MODULES


SCRIPT = """\
import masksweep, torch
masksweep.certify(torch.nn.Flatten(), torch.zeros(1), [0], patch="3%", masks=3)
masksweep.certify(torch.nn.Flatten(), torch.zeros(1), [0], patch=3)
masksweep.certify(torch.nn.Flatten(), torch.zeros(1), [0], patch="3%", mask=3)
masksweep.certfy
def occlude(chunk: masksweep.Chunk) -> str: return chunk.loaded.setup.size
"""


@pytest.mark.heavy
def test_mypy_flags_a_users_wrong_arguments(here):
    """Other packages are left unread, since PyTorch alone takes mypy a minute."""
    (here / "script.py").write_text(SCRIPT)
    assert all((ROOT / package / "py.typed").exists() for package in ("masksweep", "orchestrator", "tasks"))
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--cache-dir", os.devnull]
    mypy = [sys.executable, "-m", "mypy", *options, "script.py"]
    found = subprocess.run(mypy, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True).stdout
    assert re.findall(r"^(\S+): error: .*\[(.*)]$", found, re.M) == [
        ("script.py:3", "arg-type"),
        ("script.py:4", "call-arg"),
        ("script.py:5", "attr-defined"),
        ("script.py:6", "return-value"),
    ]


@pytest.mark.heavy
def test_the_documented_examples_run_beside_a_stray_tasks_module(here):
    (here / "tasks.py").write_text("raise SystemExit('the wrong tasks')")
    write_sweep(file="study.yaml", strategies=["greedy"], resources={"replicas": 1})
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S))
    before = f"import sys\nsys.executable = {warm_python(LAUNCHER)!r}"
    after = "assert 'ray' not in sys.modules and len(verdicts) == len(images)"
    (here / "examples.py").write_text(f"{before}\n{code}\n{after}\n")
    with Launched(sys.executable, "examples.py") as launched:
        assert "certified_accuracy" in launched.ends_with(0)


@pytest.mark.parametrize("tune", [None, {"by": {"kind": "certify", "masks": 2}}])
def test_the_documented_pivot_keeps_every_value(here, tune):
    """A study needs a longer training, since a model that gives only one answer cannot win."""
    run_here(
        datasets=[{"name": "digits", "limit": {"train": 160, "eval": 10}, "holdout": "10%"}],
        models=[CNN],
        strategies=["rand", "pretrained"],
        train={"epochs": 4 if tune else 1, "batch_size": 16, "optimizer": "adamw", "lr": [3e-3, 5e-3]},
        evaluations=[{"kind": "certify", "masks": [1, 2], "patch": ["3px", "5px"]}],
        tune=tune,
    )
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)
    exec(next(block for block in blocks if ".pivot(" in block), names := {"table": masksweep.results("s")})
    assert names["wide"].count().sum() == names["table"]["value"].count() >= 2 * 4 * 3


def test_bad_input_raises(here):
    with pytest.raises(masksweep.InputError, match="no sweep file"):
        masksweep.run("absent.yaml")
    model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)), torch.rand(2, 3, 8, 8)
    for call, message in (
        (lambda: masksweep.certify(model, images, [0, 1], patch="3"), "no unit"),
        (lambda: masksweep.certify(model, images, [0, 2], patch="3px"), "from 0 to 1"),
        (lambda: masksweep.Masker(model, "recall", patch="2px")(images, torch.tensor([0, 1])), "indices"),
    ):
        with pytest.raises(masksweep.InputError, match=message):
            call()


CHECK = """
import masksweep, timm, torch
from PIL import Image
for model in ("tiny", "cnn"):
    rows = masksweep.rows("s").query("strategy == 'rand' and model == @model")
    saved, plain = masksweep.load_model(model), timm.create_model(f"local-dir:{model}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=plain))
    pictures = [Image.open(f"d/val/{image}") for image in rows["image"]]
    images = torch.stack([saved.transform(picture) for picture in pictures])
    assert torch.equal(images, torch.stack([transform(picture) for picture in pictures]))
    assert saved.defended(images).tolist() == rows["defended"].tolist()
    assert torch.equal(plain(images), saved.model(images))
    torch.testing.assert_close(saved.model(images), torch.load(f"{model}.logits"), rtol=0, atol=1e-5)
    assert plain(images).argmax(1).tolist() == rows["undefended"].tolist()
    assert saved.config["defence"] == {"patch": "9px", "masks": 2, "fill": "black"}
assert masksweep.rows("s")["defended"].nunique() > 2
"""


@pytest.mark.heavy
def test_a_saved_model_gives_the_sweeps_predictions_in_a_fresh_process(here):
    data = [
        {"name": "d", "path": write_folders("d", classes="abcde", each=4), "preprocess": {"crop": 0.8, "mean": 0.3}}
    ]
    evaluations = [{"kind": "certify", "masks": 2, "patch": "9px", "fill": "black"}]
    run_here(datasets=data, models=[TINY, CNN], strategies=["rand", "pretrained"], evaluations=evaluations)
    for model in (TINY, CNN):
        loaded = open_cell(plan_of(file="one.yaml", datasets=data, models=[model])).evaluations.loaded()
        images = Chunk(loaded, loaded.images.decode(np.arange(len(loaded.images)))).images
        torch.save(loaded.model(images), f"{model['name']}.logits")
    assert "fits 4 cells" in command("save-model", "s.yaml", "-o", "x").text
    for model in ("tiny", "cnn"):
        assert [command("save-model", "s.yaml", "--cell", f"{model},rand", "-o", model).code for _ in range(2)] == [
            0,
            2,
        ]
    with Launched(warm_python(), "-c", CHECK) as launched:
        launched.ends_with(0)
    assert masksweep.load_model("s", "cnn,pretrained").config["label_names"] == list("abcde")
