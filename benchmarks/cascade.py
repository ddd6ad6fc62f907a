"""Benchmark of the cascade against plain double masking, at 6x6 and with a 32 px patch, on the sample images.

It chooses the threshold on one half of the images, and measures accuracy and speed on the other half.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import masksweep
from benchmarks.common import spread
from benchmarks.model import PHOTOGRAPHS, SIZE, VIT, Case, Options
from benchmarks.startup import seconds_of_run
from tasks.core.devices import device_name
from tasks.defences.cascade import Cascade
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.scoring.token_scorers import scorer_for

PATCH = 32
MASKS = 6
THRESHOLDS = [0.5, 0.7, 0.8, 0.9, 0.95, 0.99]
MOST_LOSS = 0.01
"""The accuracy that a threshold may lose against plain double masking on the images that it is chosen on."""
SLICES = 4
"""The images are timed in this many parts, each between two samples of the literal loop."""


@dataclass(frozen=True)
class Subject:
    """A model to benchmark: its name in `benchmarks.model`, its entry in a sweep file, and how its masks are filled."""

    name: str
    entry: Any
    fill: str


AS_IN_TIMM = {"crop": "90%", "resize": "short_side", "interpolation": "bicubic"}
SUBJECTS = {
    "resnet50": Subject("resnet50.a1_in1k", "resnet50.a1_in1k", "mean"),
    "vit": Subject(VIT, {"name": "vit-b", "arch": VIT, "preprocess": AS_IN_TIMM}, "drop"),
}


def sweep_of(
    subject: Subject, folder: Path, half: int, limits: list[int], thresholds: list[float | None]
) -> dict[str, Any]:
    """Return a sweep that certifies one half of the images: every second class folder, linked from under `folder`."""
    links = folder / f"half-{half}"
    links.mkdir(parents=True, exist_ok=True)
    for synset in sorted(PHOTOGRAPHS.iterdir())[half::2]:
        if not (links / synset.name).exists():
            (links / synset.name).symlink_to(synset)
    certify = {"kind": "certify", "patch": f"{PATCH}px", "masks": MASKS, "fill": subject.fill, "cascade": thresholds}
    return {
        "datasets": [{"name": "imagenet", "path": str(links), "limit": limits[half]}],
        "models": [subject.entry],
        "evaluations": [certify],
        "resources": {"gpus_per_replica": 0},
    }


def rows_by_threshold(sweep: dict[str, Any], file: Path) -> dict[float | None, pd.DataFrame]:
    """Run what the store beside `file` lacks of a sweep, and return each threshold's rows. None is plain."""
    file.write_text(json.dumps(sweep))
    store = file.parent / "results"
    masksweep.run(file, store=store)
    rows = masksweep.rows(file, store=store).set_index("image")
    rows["correct"] = rows["defended"] == rows["label"]
    cascades = {threshold: rows[rows["cascade"] == threshold] for threshold in sorted(set(rows["cascade"].dropna()))}
    return {None: rows[rows["cascade"].isna()], **cascades}


def print_accuracies(heading: str, found: dict[float | None, pd.DataFrame]) -> None:
    """Print a Markdown table of each threshold's accuracies and views, and the images that it gains and loses."""
    plain = found[None]["certified"]
    print(f"\n{heading}, {len(plain)} images\n")
    print("| Threshold | Certified | Defended | Gained | Lost | Views per image | Per certified image |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for threshold, rows in found.items():
        certified = rows["certified"]
        print(
            f"| {threshold or 'plain'} | {certified.mean():.1%} | {rows['correct'].mean():.1%} "
            f"| {(certified & ~plain).sum()} | {(plain & ~certified).sum()} | {rows['passes'].mean():.0f} "
            f"| {rows['passes'][certified].mean():.0f} |",
            flush=True,
        )


def choose(found: dict[float | None, pd.DataFrame]) -> float:
    """Return the lowest threshold that loses at most `MOST_LOSS` of either accuracy, as every higher one does too."""
    plain = found[None][["certified", "correct"]].mean()
    chosen = THRESHOLDS[-1]
    for threshold in reversed(THRESHOLDS):
        if (plain - found[threshold][plain.index].mean()).round(9).max() > MOST_LOSS:
            break
        chosen = threshold
    return chosen


def race_literal_loop(subject: Subject, threshold: float, found: dict[float | None, pd.DataFrame]) -> None:
    """Time the cascade in this process against the literal loop with filled masks, and check it against the sweep."""
    case = Case(subject.name, Options(), torch.device("cpu"))
    rows = found[threshold]
    case.paths = [PHOTOGRAPHS / image for image in rows.index]
    images, labels = case.images(1)
    scorer = scorer_for(case.model, drop=subject.fill == "drop")
    masks = covering_set(SIZE, (PATCH, PATCH), MASKS, scorer.unit(SIZE))
    cascade = Cascade(masks.boxes.reshape(*masks.shape, 4), threshold)
    certified: list[bool] = []

    def certify(part: np.ndarray) -> None:
        certified.extend(verdict.certified for verdict in cascade.certify(scorer, images[part], labels[part]))

    cascade.predict(scorer, images[:1])  # warms up
    case.baseline()
    literal_seconds, our_seconds = [], []
    before, _ = case.baseline()
    for part in np.array_split(np.arange(len(images)), SLICES):
        our_seconds.append(case.clock(partial(certify, part))[0])
        after, _ = case.baseline()
        literal_seconds.append(statistics.mean([before, after]) * masks.pairs * len(part))
        before = after
    if certified != rows["certified"].tolist():
        sys.exit("the sweep certifies other images")
    all_views = partial(DoubleMasking(masks.boxes).certify, scorer, images[:1], labels[:1], exhaustive=True)
    plain_seconds = case.clock(all_views)[0] / masks.pairs * found[None]["passes"].sum()
    ratios = np.divide(literal_seconds, our_seconds)
    print(
        f"\nAt {threshold}, the cascade takes {sum(our_seconds):.0f} s and the literal loop {sum(literal_seconds):.0f} "
        f"s: {sum(literal_seconds) / sum(our_seconds):.1f}x, and by parts {spread(ratios.tolist())}. Plain double "
        f"masking takes {plain_seconds:.0f} s, scaled up from the views of one image.",
        flush=True,
    )


def race_commands(plain: dict[str, Any], cascade: dict[str, Any]) -> None:
    """Time `masksweep run` of two sweeps, each in a new store, and print how much faster the second is."""
    seconds = []
    for sweep in (plain, cascade):
        with tempfile.TemporaryDirectory() as folder:
            seconds.append(seconds_of_run(folder, json.dumps(sweep)))
    print(
        f"\nAs whole commands: {seconds[0]:.0f} s plain, {seconds[1]:.0f} s cascaded, {seconds[0] / seconds[1]:.2f}x."
    )


def main() -> None:
    """Choose the threshold for one model, and print its accuracy and speed on the other images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SUBJECTS)
    parser.add_argument("folder", type=Path, help="where to keep the store, so that a second run only times")
    parser.add_argument("--images", type=int, nargs=2, default=[100, 100], help="how many to take from each half")
    parser.add_argument("--time", nargs="*", choices=["loop", "commands"], default=["loop", "commands"])
    given = parser.parse_args()
    subject = SUBJECTS[given.model]
    folder = given.folder.absolute()
    sweep = partial(sweep_of, subject, folder, limits=given.images)
    print(f"{device_name(torch.device('cpu'))}, {torch.get_num_threads()} threads, torch {torch.__version__}.")

    tried = rows_by_threshold(sweep(half=0, thresholds=[None, *THRESHOLDS]), folder / f"{given.model}-choose.yaml")
    print_accuracies("The half that chooses", tried)
    threshold = choose(tried)
    found = rows_by_threshold(sweep(half=1, thresholds=[None, threshold]), folder / f"{given.model}-report.yaml")
    print_accuracies("The other half", found)
    if "loop" in given.time:
        race_literal_loop(subject, threshold, found)
    if "commands" in given.time:
        race_commands(sweep(half=1, thresholds=[None]), sweep(half=1, thresholds=[threshold]))


if __name__ == "__main__":
    main()
