"""What `plan` and `preview` tell before a run."""

import time

import pytest
import torch
from PIL import Image

from orchestrator.plan.cost_estimates import Stopwatch
from tests.helpers import command, plan_of, run_here, write_sweep


def test_init_plan_measure_and_preview(here):
    assert [command("init").code for _ in range(2)] == [0, 2]
    assert "2 trainings" in command("plan", "sweep.yaml").text
    assert command("preview", "sweep.yaml").code == 0
    assert Image.open(next(here.glob("preview/*.png"))).width > 800
    assert "hours) of compute" in command("plan", write_sweep(evaluations=["certify", "corner"]), "--measure").text
    assert not (here / "results").exists()


CLOCKED = """
import time
from torch import nn

class Clocked(nn.Sequential):
    def forward(self, x):
        time.advance(len(x) * (3 if self.training else 1))
        return super().forward(x)

def make(num_classes):
    return Clocked(nn.Flatten(), nn.Linear(3072, num_classes))
"""


def test_an_estimate_is_the_time_that_the_steps_then_take(here, monkeypatch):
    """On a clock that only the model moves: a second for each image that it sees, and three in training."""
    now = [0.0]
    monkeypatch.setattr(time, "advance", lambda seconds: now.__setitem__(0, now[0] + seconds), raising=False)
    monkeypatch.setattr(time, "perf_counter", lambda real=time.perf_counter: now[0] + real() / 1e6)
    (here / "clocked.py").write_text(CLOCKED)
    sweep = {
        "datasets": [{"name": "digits", "limit": 64}],
        "models": [{"name": "m", "arch": "clocked:make", "weights": "random", "image_size": 32}],
        "strategies": ["greedy_3x3"],
        "train": {"epochs": 4, "unmasked_epochs": 2, "batch_size": 16},
        "evaluations": [
            {"kind": "certify", "masks": 6, "exhaustive": True},
            {"kind": "shuffle", "grid": 2, "repeats": 20},
        ],
    }
    (cell,), (state,) = plan_of(**sweep).cells, run_here(**sweep).states
    stopwatch = Stopwatch(torch.device("cpu"), torch.get_num_threads())
    for step in (cell.training, *cell.evaluations):
        assert stopwatch.seconds(cell, step) == pytest.approx(state.manifests[step.id].result["seconds"], rel=0.1)
