"""The data's part: ten times the images, decoding in processes, and ten occlusion levels in one pass."""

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
from orchestrator.execute.in_process import InProcess
from orchestrator.execute.messages import ReplicaSettings
from orchestrator.plan.packing import pack
from orchestrator.plan.planner import ready_plan
from orchestrator.plan.steps import Plan
from orchestrator.run.preparing import save_indexes
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.data.dataset import Dataset
from tasks.data.prefetch import Workers
from tasks.data.selecting import inspect_dataset

IMAGES_A_SHARD = 2000


def plan_of(sweep: dict[str, Any]) -> Plan:
    return ready_plan(expand(Document("bench.yaml", json.dumps(sweep), os.getcwd())), lambda message: None)


def evaluate(plan: Plan) -> tuple[float, float]:
    """Seconds and peak megabytes of all that a replica does for the plan's one cell, store included."""
    with tempfile.TemporaryDirectory() as folder:
        save_indexes(store := Store(folder), packed := pack(plan, store))
        replica = InProcess(ReplicaSettings(folder, torch.get_num_threads()), torch.device("cpu")).replica
        replica.open(packed.cells[0])
        ids, evaluations = replica.cell.survey(), replica.evaluations
        reset_peak_memory()
        seconds = timed(lambda: (evaluations.evaluate(ids, itertools.count().__next__), evaluations.finish(ids)))
        assert not replica.cell.survey()
        return seconds, peak_megabytes()


def _write_folders(data: Path, images: Iterator[bytes]) -> None:
    for number, image in enumerate(images):
        path = data / "val" / f"class{number % 100}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)


def _write_shards(data: Path, images: Iterator[bytes]) -> None:
    data.mkdir()
    for shard, samples in itertools.groupby(enumerate(images), lambda sample: sample[0] // IMAGES_A_SHARD):
        with tarfile.open(data / f"val-{shard:04}.tar", "w") as tar:
            for number, image in samples:
                for ending, content in (("png", image), ("cls", b"%d" % (number % 100))):
                    (member := tarfile.TarInfo(f"{number}.{ending}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))


LAYOUTS = {"folders": _write_folders, "tar": _write_shards}


def _measure(layout: str, count: int) -> tuple[float, float, float, float]:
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
    figures = []
    for images in (count, 10 * count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            figures.append(fresh.submit(_measure, layout, images).result())
    print(f"| {layout} | {count:,} images | {10 * count:,} | Ratio |\n|---|---|---|---|")
    names = ("First index, s", "Index again, s", "Evaluation, s", "Evaluation, peak MB")
    for name, small, large in zip(names, *figures, strict=True):
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f}x |", flush=True)


def decoding(rounds: int) -> None:
    """The stream alone, and beside a thread that holds the interpreter's lock as one that launches kernels does."""
    plan = plan_of(
        {"datasets": [{"name": "imagenet", "path": str(SHARED / "data/imagenet-200")}], "models": ["resnet18.a1_in1k"]}
    )
    setup, cpus = plan.cells[0].setup, torch.get_num_threads()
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

    for title, launches in (("alone", 0), ("beside 10,000 tiny operations a batch", 10_000)):
        ratios = [seconds(False, launches) / seconds(True, launches) for _ in range(rounds)]
        print(f"decoding {title}, {cpus} processes against {cpus} threads: {spread(ratios)}", flush=True)


def levels(rounds: int, images: int) -> None:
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
    parser.add_argument("--images", type=int, default=20_000, help="in the smaller generated set")
    parser.add_argument("--real-images", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=LAYOUTS, help="just ten times the images, in this layout")
    options = parser.parse_args()
    for layout in [options.only] if options.only else LAYOUTS:
        scale(layout, options.images)
    if not options.only:
        decoding(options.rounds)
        levels(options.rounds, options.real_images)
