"""A small sweep for tests that disturb a real run: its model logs every call, and slows down when the test asks."""

import json
from typing import NamedTuple

import masksweep
from orchestrator.results.opened_sweep import OpenedSweep
from tests.helpers import write_sweep
from tests.processes import launch

MODEL = """
import json, multiprocessing, os, pathlib, subprocess, time
import ray
from torch import nn

FOLDER = pathlib.Path(__file__).parent

def log_and_wait(kind):
    with open(FOLDER / "calls", "a") as file:
        print(kind, os.getpid(), ray.get_runtime_context().get_node_id(), file=file)
    calls, gate = (FOLDER / "calls").read_text(), json.loads((FOLDER / "gate").read_text())
    count = calls.count("step") if kind == "step" else calls.rpartition("step")[2].count("view")
    if kind in gate["kinds"] and count > gate["after"]:
        time.sleep(gate["seconds"])

class Watched(nn.Sequential):
    def forward(self, x):
        if len(x) and ray.is_initialized():
            log_and_wait("step" if self.training else "view")
        return super().forward(x)

def make(num_classes):
    return Watched(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Flatten(), nn.Linear(64, num_classes))

if ray.is_initialized() and "ENDS_ITS_CHILDREN" in os.environ:
    child = subprocess.Popen(["sleep", "600"])
    child.terminate()
    child.wait()
    started = multiprocessing.get_context("fork").Event()
    fork = multiprocessing.get_context("fork").Process(target=lambda: (started.set(), time.sleep(600)))
    fork.start()
    started.wait()
    fork.terminate()
    fork.join()
"""
STEPS = 36
"""The optimiser steps of one training."""
REPLICAS = 2


class Call(NamedTuple):
    """Where a forward pass of the model ran."""

    pid: int
    node: str


class Scene:
    """A folder with the sweep, and the means to run it, follow its progress and check its outcome.

    A forward pass is a "step" in training mode, and a "view" in evaluation mode.
    """

    def __init__(self, folder, store="results"):
        self.folder = folder
        self.store = store if "://" in store else str(folder / store)
        (folder / "watched.py").write_text(MODEL)
        (folder / "calls").touch()
        self.full_speed()
        write_sweep(
            folder,
            datasets=[{"name": "digits", "limit": {"train": 96, "eval": 64}}],
            models=[{"name": "m", "arch": "watched:make", "weights": "random", "image_size": 32}],
            strategies=["recall"],
            train={"epochs": 3, "batch_size": 8, "optimizer": "adamw", "lr": 0.02, "schedule": "one_cycle"},
            evaluations=[{"kind": "certify", "masks": 6, "exhaustive": True}],
            resources={"replicas": REPLICAS, "cpus_per_replica": 1, "checkpoint_seconds": 0.2},
        )

    def launch(self, *arguments, **options):
        return launch("run", "s.yaml", "--store", self.store, *arguments, cwd=self.folder, **options)

    def calls(self, kind="step"):
        """Return the forward passes of one kind so far, over all launches."""
        lines = (line.split() for line in (self.folder / "calls").read_text().splitlines())
        return [Call(int(line[1]), line[2]) for line in lines if len(line) == 3 and line[0] == kind]

    def views_since_training(self):
        return (self.folder / "calls").read_text().rpartition("step")[2].count("view")

    def _set_gate(self, kinds, after, seconds):
        (self.folder / "new gate").write_text(json.dumps({"kinds": kinds, "after": after, "seconds": seconds}))
        (self.folder / "new gate").replace(self.folder / "gate")

    def full_speed(self):
        self._set_gate([], 0, 0)

    def slow_every_call(self):
        self._set_gate(["step", "view"], 0, 0.04)

    def slow_training(self, at_step=16, replicas=REPLICAS):
        """Slow the training down from just before an optimiser step, and return a test of whether that has begun.

        The steps that it still has to take leave several seconds in which to disturb it.
        """
        self._set_gate(["step"], replicas * (at_step - 2), 0.3)
        return lambda: len(self.calls()) >= replicas * at_step

    def slow_certifying(self, undisturbed):
        """Slow the certification down from half way through, and return a test of whether it has got there."""
        half = undisturbed.views_since_training() // 2
        self._set_gate(["view"], half, 0.2)
        return lambda: self.views_since_training() > half

    def outcome(self):
        """Return the digest of the trained weights, and the certificate's rows."""
        (state,) = OpenedSweep.open("s", [], self.store).states
        return state.training.weights, masksweep.rows("s", store=self.store).to_json()

    def check_against(self, undisturbed, kills_in_training):
        """Check that the outcome is an undisturbed run's, and that little was done twice."""
        assert self.outcome() == undisturbed.outcome()
        most_steps = REPLICAS * (STEPS + 6 * kills_in_training)
        assert len(self.calls()) <= most_steps, "more than a checkpoint interval was redone"
        most_views = len(undisturbed.calls("view")) * 1.35 + 24 * kills_in_training
        assert len(self.calls("view")) < most_views, "chunks were redone"
