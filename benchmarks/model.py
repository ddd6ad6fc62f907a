"""Benchmarks of certification, the mask search and training, against the published methods written literally.

They need neither Ray nor pydantic.
"""

import argparse
import copy
import csv
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import nn

from benchmarks import literal
from benchmarks.common import SHARED, peak_megabytes, reset_peak_memory, spread, timed
from tasks.checks.findings import CheckFailed
from tasks.core.devices import best_device, device_name, synchronize, true_float32
from tasks.defences.double_masking import Certificate, DoubleMasking
from tasks.defences.mask_sets import covering_set, nested_sets
from tasks.models import transformers_layout
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import ViewScorer
from tasks.training.backward import Backward, place_for_training
from tasks.training.search import multi_size_pairs, search
from tasks.training.team import Team

VIT = "google/vit-base-patch16-224"
SIZE = (224, 224)
PATCH = (39, 39)
BATCH = 16
PHOTOGRAPHS = SHARED / "data/imagenet-200/val"
VERDICTS = SHARED / "expected/certify.csv"
HEADER = "| Model | Work | Speed-up: median (range) | Baseline, ms per view | Peak MB | |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Options:
    """The settings of a benchmark run."""

    rounds: int = 3
    in_full: int = 1
    """How many images the baseline certifies in full on a CPU, to compare verdicts."""
    compile: bool = False
    random_weights: bool = False

    @property
    def real(self) -> bool:
        """Does the benchmark use pretrained weights and real images?"""
        return PHOTOGRAPHS.is_dir() and not self.random_weights

    def describe(self) -> str:
        """Return a sentence for the report that says which weights and images the benchmark uses."""
        if self.real:
            return "Pretrained weights and real images."
        cause = "" if PHOTOGRAPHS.is_dir() else f" on noise, since there are no images at {PHOTOGRAPHS}"
        return f"Random weights{cause}. Verdicts are compared with the baseline's alone, and early exit is not timed."


def load(name: str, pretrained: bool) -> nn.Module:
    """Build a model to benchmark from its timm name, or Google's ViT-B from its Hugging Face name."""
    torch.manual_seed(0)
    if name != VIT:
        sized: dict[str, Any] = {"img_size": SIZE} if "vit" in name else {}
        return timm.create_model(name, pretrained=pretrained, **sized)
    model = timm.create_model("vit_base_patch16_224.orig_in21k_ft_in1k", norm_layer=partial(nn.LayerNorm, eps=1e-12))
    if pretrained:
        state = safetensors.torch.load_file(hf_hub_download(VIT, "model.safetensors"))
        model.load_state_dict(transformers_layout.rename(state, model))
    return model


def _titled(work: str, mixed: bool) -> str:
    return f"{work}, mixed" if mixed else work


class Case:
    """One model on one device with a batch of images, and the benchmarks that can be run on it."""

    def __init__(self, name: str, options: Options, device: torch.device) -> None:
        self.name = name
        self.options = options
        self.device = device
        self.model = load(name, options.real).eval().to(self.device)
        config = timm.data.resolve_data_config({"input_size": (3, *SIZE)}, model=self.model)
        self.transform = timm.data.create_transform(**config)
        self.paths = sorted(PHOTOGRAPHS.glob("*/*.JPEG"))
        self.batch, self.labels = (values[:BATCH] for values in self.images(12))

    def images(self, every: int) -> tuple[Any, Any]:
        """Return every n-th sample image [N, C, H, W] on the device, with labels. Noise stands in for absent ones."""
        synsets = timm.data.ImageNetInfo().label_names()
        labels = np.array([synsets.index(path.parent.name) for path in self.paths] or range(0, 1000, 5))[::every]
        photographs = [self.transform(Image.open(path).convert("RGB")) for path in self.paths[::every]]
        return (torch.stack(photographs) if photographs else torch.randn(len(labels), 3, *SIZE)).to(self.device), labels

    def scorer(self, mixed: bool, **techniques: Any) -> ViewScorer:
        """Return a `ViewScorer` for the benchmarked model, with the given optimisations switched on or off."""
        allowed = Techniques(compile=None if self.options.compile else False, **techniques)
        return ViewScorer(self.model, mixed=mixed, techniques=allowed)

    def clock(self, work: Callable[[], object]) -> tuple[float, float]:
        """Run `work` once on the device, and return the seconds and the peak megabytes that it took."""
        reset_peak_memory()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = timed(work) + timed(lambda: synchronize(self.device))
        return seconds, torch.cuda.max_memory_allocated() / 2**20 if self.device.type == "cuda" else peak_megabytes()

    def baseline(self) -> tuple[float, float]:
        """Time a few batches of the unoptimised method, and return its seconds per view and peak megabytes."""
        boxes = covering_set(SIZE, PATCH, 6).boxes
        calls_on_cpu = 1 if self.name == VIT else 2
        calls = 20 if self.device.type == "cuda" else calls_on_cpu
        with true_float32():
            seconds, peak = self.clock(
                lambda: [literal.forward(self.model, self.batch, boxes[[i, -i]]).argmax(1).cpu() for i in range(calls)]
            )
        return seconds / calls / BATCH, peak

    def race(self, title: str, work: Callable[[], object], views: int, more: Callable[[], str] = str) -> None:
        """Time `work` in alternation with the baseline, and print the speed-up as a table row.

        `views` is how many masked images the baseline would score to do the same work. `more` returns the row's note.
        """
        ratios = []
        before = self.baseline()
        for _ in range(self.options.rounds):
            seconds, peak = self.clock(work)
            after = self.baseline()
            ratios.append(statistics.mean([before[0], after[0]]) * views / seconds)
            before = after
        self.row(title, ratios, before[0], peak, more())

    def row(self, title: str, ratios: list[float], baseline: float, peak: float, more: str = "") -> None:
        """Print one row of the Markdown table of results."""
        print(f"| {self.name} | {title} | {spread(ratios)} | {1000 * baseline:.1f} | {peak:.0f} | {more} |", flush=True)

    def check(self, side: int, every: int, certificates: list[Certificate]) -> None:
        """Raise `CheckFailed` if a certificate differs from the verdict in the reference data, where there is one."""
        if not self.options.real or not VERDICTS.exists():
            return
        names = [f"{path.parent.name}/{path.name}" for path in self.paths[::every]]
        by_image = dict(zip(names, certificates, strict=False))
        with VERDICTS.open() as file:
            for row in csv.DictReader(file):
                ours = by_image.get(row["image"])
                if ours is not None and (row["model"], int(row["masks_per_side"])) == (self.name, side):
                    expected = int(row["undefended"]), int(row["defended"]), row["certified"] == "true"
                    if (ours.undefended, ours.defended, ours.certified) != expected:
                        raise CheckFailed(f"{self.name}: {row['image']} differs from the expected verdict")

    def certification(self, side: int, every: int, mixed: bool) -> None:
        """Time certification of every n-th image with `side` x `side` masks, and check the verdicts."""
        masks = covering_set(SIZE, PATCH, side)
        images, labels = self.images(every)
        scorer = self.scorer(mixed)
        few = len(images) if self.device.type == "cuda" else 1  # without early exit, every image costs the same
        found: list[Certificate] = []

        def run(count: int, exhaustive: bool) -> None:
            found[:] = DoubleMasking(masks.boxes).certify(scorer, images[:count], labels[:count], exhaustive)
            self.check(side, every, found)

        def outcome() -> str:
            share = np.mean([certificate.certified for certificate in found])
            passes = np.mean([certificate.passes for certificate in found])
            return f"{len(found)} images, {share:.0%} certified, {passes:.0f} forward passes per image"

        run(few, True)  # warms up
        title = _titled(f"certify {side}x{side}", mixed)
        paths = ", ".join(sorted(scorer.fast_paths()))
        self.race(f"{title}, no early exit", lambda: run(few, True), few * masks.pairs, lambda: paths)
        if self.options.real:
            self.race(title, lambda: run(len(images), False), len(images) * masks.pairs, outcome)
        count = len(images) if self.device.type == "cuda" else self.options.in_full
        with true_float32():
            tables = literal.tables(self.model, images[:count], masks.boxes) if count else ()
        for table, label, ours in zip(tables, labels, found, strict=False):
            if (literal.defended(table), (table == label).all()) != (ours.defended, ours.certified):
                raise CheckFailed(f"{self.name}: an image of class {label} differs from the literal verdict")

    def views(self, title: str, mixed: bool, **techniques: bool) -> None:
        """Time the scoring of randomly masked images with the given optimisations, and print a table row."""
        scorer = self.scorer(mixed, **techniques)
        count = 2048 if self.device.type == "cuda" else 16
        boxes = covering_set(SIZE, PATCH, 6).boxes[np.random.default_rng(0).integers(36, size=(count, 2))]
        images = self.batch[np.arange(count) % BATCH]
        scorer.logits(images, boxes)
        self.race(title, lambda: scorer.logits(images, boxes), count)

    def parts(self, mixed: bool) -> None:
        """Time the scoring of masked images as the optimisations are added one by one."""
        self.views("views: layout and batch size alone", mixed, fuse=False)
        if self.name == VIT:
            self.views("views: with fused layers", mixed, class_token=False)
        self.views("views: with the class-token block" if self.name == VIT else "views: with fused layers", mixed)

    def greedy_search(self, mixed: bool) -> None:
        """Time the greedy mask search, with weights that change before each batch as they do in training."""
        coarse, fine, children = nested_sets(SIZE, PATCH)
        model = copy.deepcopy(self.model)
        scorer = ViewScorer(model, mixed=mixed, guard=False)
        boxes = np.vstack([coarse.boxes, fine.boxes])

        def step() -> None:
            with torch.no_grad():
                torch._foreach_mul_(list(model.parameters()), 1 + 1e-6)
            scorer.refresh()
            search(scorer, self.batch, self.labels, boxes, lambda losses: multi_size_pairs(losses, children))

        step()
        self.race(_titled("greedy search, weights changing", mixed), step, 26 * BATCH)

    def training_step(self, mixed: bool) -> None:
        """Time the gradients and the update for two views per image, against a plain float32 training step."""
        boxes = covering_set(SIZE, PATCH, 6).boxes[[[0, 20], [7, 35]]]
        plain = copy.deepcopy(self.model).train()
        model = place_for_training(copy.deepcopy(plain), self.device)
        backward = Backward(ViewScorer(model), BATCH, Team(), mixed)
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9)
        plain_optimizer = torch.optim.SGD(plain.parameters(), 1e-6, 0.9)

        def ours() -> None:
            backward(self.batch, self.labels, np.tile(boxes, (BATCH, 1, 1, 1)), seed=0).tolist()
            backward.gradients.buffer.div_(BATCH)
            optimizer.step()

        def theirs() -> None:
            with true_float32():
                literal.training_step(plain, plain_optimizer, self.batch, self.labels, boxes)

        ours()  # warms up
        theirs()
        rounds = [(self.clock(theirs)[0], *self.clock(ours)) for _ in range(self.options.rounds)]
        ratios = [baseline / seconds for baseline, seconds, _ in rounds]
        self.row(_titled("training step", mixed), ratios, rounds[-1][0] / (2 * BATCH), rounds[-1][2])


def main() -> None:
    """Run the benchmarks for the models named on the command line, and print a Markdown table."""
    cases = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k", "vit": VIT}
    cases |= {"convnext": "convnext_tiny", "resnetv2": "resnetv2_50x1_bit"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--in-full", type=int, default=1, help="images that the baseline runs in full on a CPU")
    parser.add_argument("--mixed", action="store_true", help="score in half precision, with the float32 guard")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--random-weights", action="store_true", help="for a host without downloads")
    parser.add_argument("--training", action="store_true", help="time a training step too")
    given = parser.parse_args()
    device = best_device()
    options = Options(given.rounds, given.in_full, given.compile, given.random_weights)
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}. {options.describe()}")
    print(f"\n{HEADER}")
    for key in given.models:
        pretrained = key in ("resnet18", "resnet50", "vit")
        case = Case(cases[key], options if pretrained else replace(options, random_weights=True), device)
        case.baseline()
        print(f"| {case.name} | the baseline | | | {case.baseline()[1]:.0f} | |")
        case.parts(given.mixed)
        if pretrained:
            case.certification(3 if key == "vit" else 6, 32 if key == "resnet50" else 16, given.mixed)
        if key == "resnet50":
            case.greedy_search(given.mixed)
        if given.training:
            case.training_step(given.mixed)
    print("\nEvery verdict that was compared matches.")


if __name__ == "__main__":
    try:
        main()
    except CheckFailed as error:
        sys.exit(str(error))
