"""`make gpu-check`, as far as it goes without a GPU."""

import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check, model
from tests.helpers import ROOT, environment
from tests.standin import StandIn

pytestmark = pytest.mark.heavy

BARE_HOST = """
import runpy, sys
sys.modules.update(dict.fromkeys("ray pydantic pyarrow pandas scipy sklearn mlflow psutil pytest rich typer".split()))
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="a Mac's GPU cannot be hidden")
def test_it_needs_only_torch_and_timm_and_refuses_a_cpu():
    variables = environment(CUDA_VISIBLE_DEVICES="")
    done = subprocess.run([sys.executable, "-c", BARE_HOST], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "gpu-check needs a GPU" in done.stderr
    assert "Traceback" not in done.stderr


def test_it_runs_on_the_stand_in_without_the_reference_data(tmp_path, monkeypatch, capsys):
    """The device checks have tests of their own."""
    monkeypatch.setattr(model, "PHOTOGRAPHS", tmp_path / "absent")
    monkeypatch.setattr(model, "SIZE", (64, 64))
    monkeypatch.setattr(model, "PATCH", (11, 11))
    monkeypatch.setattr(gpu_check, "device_checks", lambda device: [])
    with StandIn(tensor_cores=True) as card:
        code = gpu_check.run(card.device, ["test_vit"], model.Options(rounds=1))
    text = capsys.readouterr().out
    assert code == 0, text
    assert "ok      collective" in text, text
    assert "Random weights on noise" in text, text
    assert all(f"| test_vit | {work}" in text for work in ("certify 3x3, mixed", "greedy search", "training step"))
