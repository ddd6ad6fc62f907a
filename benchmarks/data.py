"""Benchmarks of data handling: ten times the images, decoding in processes, and ten occlusion levels at once."""

import argparse
import io
import itertools
import json
import multiprocessing
import os
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import timm
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from benchmarks.common import SHARED, peak_megabytes, reset_peak_memory, spread, timed
from benchmarks.orchestration import TINY
from orchestrator.execute.in_process import InProcessReplicas
from orchestrator.execute.messages import ReplicaSettings
from orchestrator.plan.packer import pack
from orchestrator.plan.steps import Plan
from orchestrator.planner import ready_plan
from orchestrator.run.store_setup import save_indexes
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.data.data_info import inspect_dataset
from tasks.data.dataset import Dataset
from tasks.data.prefetch import Workers

IMAGES_PER_SHARD = 2000


def plan_of(sweep: dict[str, Any]) -> Plan:
    """Plan a sweep that is given as a dictionary."""
    return ready_plan(expand(Document("bench.yaml", json.dumps(sweep), os.getcwd())), lambda message: None)


def evaluate(plan: Plan) -> tuple[float, float]:
    """Run the evaluations of a one-cell plan in a new store, and return the seconds and peak megabytes taken."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        packed = pack(plan, store)
        save_indexes(store, packed)
        replica = InProcessReplicas(ReplicaSettings(folder, torch.get_num_threads()), torch.device("cpu")).replica
        replica.open(packed.cells[0])
        ids = replica.cell.missing_steps()
        evaluations = replica.evaluations
        reset_peak_memory()
        seconds = timed(lambda: (evaluations.evaluate(ids, itertools.count().__next__), evaluations.finish(ids)))
        assert not replica.cell.missing_steps()
        return seconds, peak_megabytes()


def _write_folders(data: Path, images: Iterator[bytes]) -> None:
    """Write encoded images as a dataset with one folder per class."""
    for number, image in enumerate(images):
        path = data / "val" / f"class{number % 100}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)


def _write_shards(data: Path, images: Iterator[bytes]) -> None:
    """Write encoded images as a dataset of tar shards, with a label file beside each image."""
    data.mkdir()
    for shard, samples in itertools.groupby(enumerate(images), lambda sample: sample[0] // IMAGES_PER_SHARD):
        with tarfile.open(data / f"val-{shard:04}.tar", "w") as tar:
            for number, image in samples:
                for ending, content in (("png", image), ("cls", b"%d" % (number % 100))):
                    member = tarfile.TarInfo(f"{number}.{ending}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


LAYOUTS = {"folders": _write_folders, "tar": _write_shards}


def _measure(layout: str, count: int) -> tuple[float, float, float, float]:
    """Generate a dataset, and return the seconds to index it, index it again and evaluate it, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MASKSWEEP_CACHE"] = f"{folder}/cache"
        buffer = io.BytesIO()
        Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(buffer, "PNG")
        LAYOUTS[layout](Path(folder, "data"), (buffer.getvalue() + number.to_bytes(4) for number in range(count)))
        first, again = (timed(lambda: inspect_dataset(Dataset(path=f"{folder}/data"))) for _ in range(2))
        sweep = {
            "datasets": [{"name": "generated", "path": f"{folder}/data"}],
            "models": [
                {"name": "tiny", "arch": "vit_tiny_patch16_224", "weights": "random", "image_size": 16, "args": TINY}
            ],
            "evaluations": [{"kind": "patch_drop", "grid": 2, "drop": 0.5}],
        }
        return first, again, *evaluate(plan_of(sweep))


def scale(layout: str, count: int) -> None:
    """Print how the time and memory for indexing and evaluation grow from `count` images to ten times as many."""
    figures = []
    for images in (count, 10 * count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            figures.append(fresh.submit(_measure, layout, images).result())
    print(f"| {layout} | {count:,} images | {10 * count:,} | Ratio |\n|---|---|---|---|")
    names = ("First index, s", "Index again, s", "Evaluation, s", "Evaluation, peak MB")
    for name, small, large in zip(names, *figures, strict=True):
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f}x |", flush=True)


def decoding(rounds: int) -> None:
    """Print how much faster images are decoded by worker processes than by threads.

    Decoding is timed alone, and beside a loop that holds the interpreter's lock as launching GPU kernels does.
    """
    plan = plan_of(
        {"datasets": [{"name": "imagenet", "path": str(SHARED / "data/imagenet-200")}], "models": ["resnet18.a1_in1k"]}
    )
    setup = plan.cells[0].setup
    cpus = torch.get_num_threads()
    assert setup is not None and setup.data is not None and setup.data.eval.index is not None
    index = pa.concat_tables([setup.data.eval.index] * 8)

    def seconds(processes: bool, launches: int) -> float:
        images = setup.images(setup.dataset.source(False), setup.data.eval, index, Workers(cpus, processes))  # type: ignore[union-attr]

        def consume() -> None:
            value = torch.zeros(1)
            for _ in images.stream(np.arange(len(index)).reshape(-1, 64), 64, ahead=4):
                for _ in range(launches):
                    value.add_(1)

        return timed(consume)

    for title, launches in (("alone", 0), ("beside 10,000 tiny operations per batch", 10_000)):
        ratios = [seconds(False, launches) / seconds(True, launches) for _ in range(rounds)]
        print(f"decoding {title}, {cpus} processes against {cpus} threads: {spread(ratios)}", flush=True)


def levels(rounds: int, images: int) -> None:
    """Print how much faster one evaluation of ten occlusion levels is than ten separate passes over the images."""
    folder = SHARED / "data/imagenet-200"
    plan = plan_of(
        {
            "datasets": [{"name": "imagenet", "path": str(folder), "limit": images}],
            "models": ["resnet50.a1_in1k"],
            "evaluations": ["patch_drop"],
        }
    )
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    dataset = ImageFolder(folder / "val", timm.data.create_transform(**timm.data.resolve_data_config(model=model)))
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(dataset, range(0, 200, 200 // images)[:images]), 16)

    @torch.no_grad()
    def plain_pass() -> int:
        return sum(len(model(batch).argmax(1)) for batch, _ in loader)

    plain_pass()
    ratios = [10 * timed(plain_pass) / evaluate(plan)[0] for _ in range(rounds)]
    print(f"\nten patch_drop levels on ResNet-50, against ten plain passes over {images} images: {spread(ratios)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000, help="images in the smaller generated dataset")
    parser.add_argument("--real-images", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=LAYOUTS, help="run only the scaling benchmark, for this layout")
    options = parser.parse_args()
    for layout in [options.only] if options.only else LAYOUTS:
        scale(layout, options.images)
    if not options.only:
        decoding(options.rounds)
        levels(options.rounds, options.real_images)
