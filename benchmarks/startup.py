"""Benchmarks of whole commands: their start-up against importing timm, and a real run against the published loop."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image

from benchmarks import literal
from benchmarks.common import ROOT, SHARED, spread, timed
from benchmarks.orchestration import TRIVIAL
from tasks.defences.mask_sets import covering_set

MODEL = "resnet18.a1_in1k"
PATCH = 39
MASKS = 6
LITERAL_BATCH = 16
PHOTOGRAPHS = SHARED / "data/imagenet-200"


def seconds_of(*arguments: str, code: int = 0) -> float:
    """Run Python with these arguments and return the seconds that it took. Exit if its exit code is not `code`."""

    def work() -> None:
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
        if done.returncode != code:
            sys.exit(f"{' '.join(arguments)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")

    return timed(work)


def seconds_of_run(folder: str, text: str, code: int = 0) -> float:
    """Write a sweep file with this text into a folder, and return the seconds that `masksweep run` takes on it."""
    Path(folder, "bench.yaml").write_text(text)
    return seconds_of("-m", "orchestrator", "run", f"{folder}/bench.yaml", "--store", f"{folder}/results", code=code)


def starting(rounds: int) -> None:
    """Print the times of four short commands, as ratios to the time of importing timm before and after them."""
    commands = {
        "A typo in a top-level key is reported": (json.dumps(TRIVIAL | {"stratgies": ["rand"]}), 2),
        "Bad YAML is reported": ("datasets: [digits", 2),
        "`run` of one trivial cell, in a new store": (json.dumps(TRIVIAL), 0),
        "`run` of a finished sweep": (json.dumps(TRIVIAL), 0),
    }
    ratios = defaultdict(list)
    imports = []
    for _ in range(rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            before = seconds_of("-c", "import timm")
            taken = {name: seconds_of_run(folder, text, code) for name, (text, code) in commands.items()}
            imports.append((before + seconds_of("-c", "import timm")) / 2)
        for name, seconds in taken.items():
            ratios[name].append(seconds / imports[-1])
    print(f"| Command | Against importing timm ({statistics.median(imports[1:]):.1f} s) |\n|---|---|")
    for name, values in ratios.items():
        print(f"| {name} | {spread(values[1:])} |", flush=True)  # the first round only fills the disk's cache


def literal_verdicts(images: list[str], labels: np.ndarray) -> list[bool]:
    """Return whether each sample image is certified, according to the published method written literally."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    inputs = torch.stack([transform(Image.open(PHOTOGRAPHS / "val" / image).convert("RGB")) for image in images])
    boxes = covering_set((224, 224), (PATCH, PATCH), MASKS).boxes
    tables = np.concatenate([literal.tables(model, batch, boxes) for batch in inputs.split(LITERAL_BATCH)])
    return (tables == labels[:, None, None]).all(axis=(1, 2)).tolist()


def whole_run(images: int, rounds: int) -> None:
    """Print how much faster a whole `masksweep run` certifies real images than the published loop does.

    The command runs in a new store before and after each loop. The loop's time includes no imports.
    """
    sweep = {
        "datasets": [{"name": "imagenet", "path": str(PHOTOGRAPHS), "limit": images}],
        "models": [MODEL],
        "evaluations": [{"kind": "certify", "masks": MASKS, "patch": f"{PATCH}px"}],
        "resources": {"gpus_per_replica": 0},
    }

    def ours() -> tuple[float, pd.DataFrame]:
        with tempfile.TemporaryDirectory() as folder:
            seconds = seconds_of_run(folder, json.dumps(sweep))
            return seconds, pd.read_parquet(next(Path(folder).glob("results/steps/*/rows.parquet")))

    runs = [ours()]
    loops = []
    rows = runs[0][1]

    def loop() -> None:
        if literal_verdicts(rows["image"].tolist(), rows["label"].to_numpy()) != rows["certified"].tolist():
            sys.exit("the literal loop certifies other images")

    for _ in range(rounds):
        loops.append(timed(loop))
        runs.append(ours())
    times = [seconds for seconds, _ in runs]
    ratios = [seconds / statistics.mean(times[number : number + 2]) for number, seconds in enumerate(loops)]
    print(
        f"\nA whole run of {MASKS}x{MASKS} certificates for {MODEL} on {images} images, of which "
        f"{rows['certified'].mean():.0%} certify: {spread(ratios)} as fast as the literal loop "
        f"({statistics.median(times):.0f} s and {statistics.median(loops):.0f} s)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--images", type=int, default=24, help="images in the whole run; 0 skips that run")
    parser.add_argument("--literal-rounds", type=int, default=1)
    options = parser.parse_args()
    if options.rounds:
        starting(options.rounds)
    if options.images:
        whole_run(options.images, options.literal_rounds)
