"""Small models, images and sweeps for tests."""

import contextlib
import io
import itertools
import json
import os
import socket
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image

from orchestrator import cli
from orchestrator.console.terminal import Terminal
from orchestrator.execute.in_process import InProcessExecutor, InProcessReplicas
from orchestrator.execute.messages import ReplicaSettings
from orchestrator.plan.packer import pack
from orchestrator.planner import make_plan
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.run import launch
from orchestrator.run.launch import run_sweep
from orchestrator.run.store_setup import save_indexes
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.core.registry import STRATEGIES
from tasks.training.loop import Training
from tasks.training.recipe import Recipe

ROOT = Path(__file__).resolve().parents[1]
VIT_ARGS = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
TINY = {"name": "tiny", "arch": "vit_tiny_patch16_224", "weights": "random", "image_size": 32, "args": VIT_ARGS}
WINDOWED = TINY | {"name": "windowed", "args": VIT_ARGS | {"patch_size": 4}, "windows": "8x1"}
CNN = {"name": "cnn", "arch": "test_resnet", "weights": "random", "image_size": 32}
SWEEP = {
    "datasets": [{"name": "digits", "limit": {"train": 32, "eval": 12}}],
    "models": [TINY],
    "strategies": ["rand"],
    "patch": "5px",
    "train": {"epochs": 1, "batch_size": 16},
    "evaluations": [{"kind": "certify", "masks": 3}],
}


def lively(name, **options):
    torch.manual_seed(0)
    return enlivened(timm.create_model(name, **{"num_classes": 10} | options).eval())


def enlivened(model):
    """Random weights with nothing left at zero or one, so that every branch and statistic matters."""
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(-0.2, 0.2) if key.endswith(("bias", "mean")) else tensor.uniform_(0.5, 1.0)
    return model


def write_image(path, colour=0, size=(40, 40), **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(colour).integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, "PNG", **options)
    return path


def write_folders(root, splits=("train", "val"), classes=("cat", "dog"), each=2):
    for number, (split, name, image) in enumerate(itertools.product(splits, classes, range(each))):
        write_image(Path(root, split, name, f"{image}.png"), number)
    return Path(root)


def write_sweep(folder=".", file="s.yaml", **changes):
    """The sweep keeps to CPUs unless it says otherwise, so that a test does the same on a machine with a GPU."""
    path = Path(folder, file)
    changes["resources"] = {"gpus_per_replica": 0} | changes.get("resources", {})
    path.write_text(json.dumps({k: v for k, v in (SWEEP | changes).items() if v is not None}, indent=1, default=str))
    return path


def plan_of(folder=".", **changes):
    return make_plan(expand(Document.read(write_sweep(folder, **changes)), Store(str(Path(folder, "results")))))


def training_of(strategy="greedy", model=TINY, images=20, device="cpu", **recipe):
    setup = plan_of(datasets=[{"name": "digits", "limit": images}], models=[model], strategies=["plain"]).cells[0].setup
    data = setup.images(setup.dataset.source(False), setup.data.train, setup.data.train.index)
    recipe = Recipe(**{"epochs": 2, "batch_size": 8, "lr": 0.01} | recipe)
    return Training(setup.model.build(10).to(device), data, STRATEGIES.find(strategy)(), recipe, (5, 5), seed=0)


def on_host(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


def step_ids(plan):
    return [step for cell in plan.cells for step in cell.record().step_ids]


@contextlib.contextmanager
def without_ray(device="cpu", mlflow=False):
    """Have the command `run` use the in-process executor, and mirror to MLflow only if that is asked for."""

    def run_in_process(document, store, address, tracking, redo, terminal):
        executor = partial(InProcessExecutor, device=device)
        return run_sweep(document, store, address, tracking if mlflow else None, redo, terminal, executor)

    with mock.patch.object(launch, "run_sweep", run_in_process):
        yield


def run_here(folder=".", file=None, device="cpu", overrides=(), location=None, redo=(), board=None, **changes):
    """Run a sweep in this process, without Ray or MLflow, and return it opened for reading."""
    document = Document.read(file or write_sweep(folder, **changes), overrides)
    location = location or str(Path(folder, "results"))
    executor = partial(InProcessExecutor, device=device, board=board)
    run_sweep(document, location, None, None, list(redo), Terminal(), executor)
    return OpenedSweep.named(Store(location), document.name)


def open_cell(plan, device="cpu"):
    """A replica that has begun the plan's first cell, for tests that act between its steps."""
    save_indexes(store := Store("results"), packed := pack(plan, store))
    replica = InProcessReplicas(ReplicaSettings(store.files.location), torch.device(device)).replica
    replica.open(packed.cells[0])
    return replica


def command(*arguments):
    """The command line in this process, for verbs and refusals that start no Ray."""
    out, code = io.StringIO(), 0
    threads = torch.get_num_threads()
    with mock.patch.object(sys, "argv", ["masksweep", *map(str, arguments)]):
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            try:
                cli.main()
            except SystemExit as exit:
                code = exit.code or 0
    torch.set_num_threads(threads)  # plan --measure takes a replica's
    return SimpleNamespace(code=code, text=out.getvalue())


@contextlib.contextmanager
def away(leaving):
    """The store is renamed, and in its place is nothing, a file, or an empty folder as under a lost mount."""
    os.rename("results", "away")
    {"nothing": lambda: None, "file": Path("results").touch, "folder": Path("results").mkdir}[leaving]()
    yield
    {"nothing": lambda: None, "file": Path("results").unlink, "folder": Path("results").rmdir}[leaving]()
    assert not Path("results").exists()
    os.rename("away", "results")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=180, process=None):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        assert process is None or process.poll() is None, f"the process ended early with {process.returncode}"
        time.sleep(0.03)
    return value


def listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more
