"""The model's part: certification and search against the literal method. Needs no Ray and no pydantic."""

import argparse
import csv
import statistics
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import safetensors.torch
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import nn

from benchmarks import literal
from benchmarks.common import SHARED, peak_megabytes, reset_peak_memory, spread, timed
from tasks.certification import Certificate, certify
from tasks.devices import best_device, device_name, synchronize, true_float32
from tasks.masks import covering_set, nested_sets
from tasks.models import transformers_layout
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.tuning import Techniques
from tasks.search import multi_size_pairs, search

VIT = "google/vit-base-patch16-224"
SIZE, PATCH, BATCH = (224, 224), (39, 39), 16


def load(name: str, pretrained: bool) -> nn.Module:
    torch.manual_seed(0)
    if name != VIT:
        return timm.create_model(name, pretrained=pretrained)
    model = timm.create_model("vit_base_patch16_224.orig_in21k_ft_in1k", norm_layer=partial(nn.LayerNorm, eps=1e-12))
    if pretrained:
        state = safetensors.torch.load_file(hf_hub_download(VIT, "model.safetensors"))
        model.load_state_dict(transformers_layout.rename(state, model))
    return model


class Case:
    def __init__(self, name: str, options: argparse.Namespace, pretrained: bool = True) -> None:
        self.name, self.options, self.device = name, options, best_device()
        self.real = pretrained and not options.random_weights
        self.model = load(name, self.real).eval().to(self.device)
        self.transform = timm.data.create_transform(**timm.data.resolve_data_config(model=self.model))
        self.paths = sorted((SHARED / "data/imagenet-200/val").glob("*/*.JPEG"))
        self.batch = self.images(12)[0][:BATCH]
        self.wrong: list[str] = []

    def images(self, every: int) -> tuple[torch.Tensor, np.ndarray]:
        pixels = torch.stack([self.transform(Image.open(path).convert("RGB")) for path in self.paths[::every]])
        return pixels.to(self.device), np.arange(0, 1000, 5)[::every]

    def scorer(self, **techniques: bool) -> ViewScorer:
        allowed = Techniques(compile=self.options.compile, **techniques)  # type: ignore[arg-type]
        return ViewScorer(self.model, mixed=self.options.mixed, techniques=allowed)

    def clock(self, work: Callable[[], object]) -> tuple[float, float]:
        """Seconds, and peak megabytes."""
        reset_peak_memory()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = timed(work) + timed(lambda: synchronize(self.device))
        return seconds, torch.cuda.max_memory_allocated() / 2**20 if self.device.type == "cuda" else peak_megabytes()

    def baseline(self) -> tuple[float, float]:
        """Seconds a view, from a sample of the literal loop's batches, and peak megabytes."""
        boxes = covering_set(SIZE, PATCH, 6).boxes
        calls = 20 if self.device.type == "cuda" else 1 if self.name == VIT else 2
        with true_float32():
            seconds, peak = self.clock(
                lambda: [literal.forward(self.model, self.batch, boxes[[i, -i]]).argmax(1).cpu() for i in range(calls)]
            )
        return seconds / calls / BATCH, peak

    def race(self, title: str, work: Callable[[], object], views: int, more: Callable[[], str] = str) -> None:
        """Alternate the baseline with `work`, which stands for `views` of the baseline's."""
        ratios, before = [], self.baseline()
        for _ in range(self.options.rounds):
            seconds, peak = self.clock(work)
            after = self.baseline()
            ratios.append(statistics.mean([before[0], after[0]]) * views / seconds)
            before = after
        print(
            f"| {self.name} | {title} | {spread(ratios)} | {1000 * before[0]:.1f} | {peak:.0f} | {more()} |", flush=True
        )

    def check(self, side: int, every: int, certificates: list[Certificate]) -> None:
        ours = {f"{p.parent.name}/{p.name}": c for p, c in zip(self.paths[::every], certificates, strict=False)}
        with (SHARED / "expected/certify.csv").open() as file:
            for row in csv.DictReader(file) if self.real else ():
                if (row["model"], int(row["masks_per_side"])) == (self.name, side) and (c := ours.get(row["image"])):  # noqa: SIM102
                    if (c.undefended, c.defended, c.certified) != (
                        int(row["undefended"]),
                        int(row["defended"]),
                        row["certified"] == "true",
                    ):
                        self.wrong.append(f"{self.name}: {row['image']} differs from the expected verdict")

    def certification(self, side: int, every: int) -> None:
        masks, (images, labels), scorer = covering_set(SIZE, PATCH, side), self.images(every), self.scorer()
        few = len(images) if self.device.type == "cuda" else 1  # without early exit, every image costs the same
        found: list[Certificate] = []

        def run(count: int, exhaustive: bool) -> None:
            found[:] = certify(scorer, images[:count], labels[:count], masks, exhaustive)
            self.check(side, every, found)

        def outcome() -> str:
            share, passes = np.mean([c.certified for c in found]), np.mean([c.passes for c in found])
            return f"{len(found)} images, {share:.0%} certified, {passes:.0f} passes an image"

        run(few, True)  # warms up
        self.race(f"certify {side}x{side}, no early exit", lambda: run(few, True), few * masks.pairs)
        self.race(f"certify {side}x{side}", lambda: run(len(images), False), len(images) * masks.pairs, outcome)
        count = len(images) if self.device.type == "cuda" else self.options.in_full
        with true_float32():
            for table, label, ours in zip(
                literal.tables(self.model, images[:count], masks.boxes) if count else (), labels, found, strict=False
            ):
                if (literal.defended(table), (table == label).all()) != (ours.defended, ours.certified):
                    self.wrong.append(f"{self.name}: an image of class {label} differs from the literal verdict")

    def views(self, title: str, **techniques: bool) -> None:
        scorer, count = self.scorer(**techniques), 2048 if self.device.type == "cuda" else 16
        boxes = covering_set(SIZE, PATCH, 6).boxes[np.random.default_rng(0).integers(36, size=(count, 2))]
        images = self.batch[np.arange(count) % BATCH]
        scorer.logits(images, boxes)
        self.race(title, lambda: scorer.logits(images, boxes), count)

    def parts(self) -> None:
        self.views("views: layout and batch size alone", fuse=False)
        if self.name == VIT:
            self.views("views: with fused layers", class_token=False)
        self.views("views: with the class-token block" if self.name == VIT else "views: with fused layers")

    def greedy_search(self) -> None:
        coarse, fine, children = nested_sets(SIZE, PATCH)
        scorer, boxes, labels = self.scorer(), np.vstack([coarse.boxes, fine.boxes]), np.arange(0, 1000, 60)[:BATCH]

        def step() -> None:
            with torch.no_grad():
                torch._foreach_mul_(list(self.model.parameters()), 1 + 1e-6)
            scorer.refresh()
            search(scorer, self.batch, labels, boxes, lambda losses: multi_size_pairs(losses, children))

        step()
        self.race("greedy search, weights changing", step, 26 * BATCH)


def main() -> None:
    cases = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k", "vit": VIT}
    cases |= {"convnext": "convnext_tiny", "resnetv2": "resnetv2_50x1_bit"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--in-full", type=int, default=1, help="images that the baseline runs in full on a CPU")
    parser.add_argument("--mixed", action="store_true", help="score in half precision, with the float32 guard")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--random-weights", action="store_true", help="for a host without downloads")
    options, wrong = parser.parse_args(), []
    print(f"{device_name(best_device())}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Model | Work | Speed-up: median (range) | Baseline, ms a view | Peak MB | |\n|---|---|---|---|---|---|")
    for key in options.models:
        case = Case(cases[key], options, pretrained=key in ("resnet18", "resnet50", "vit"))
        case.baseline()
        print(f"| {case.name} | the baseline | | | {case.baseline()[1]:.0f} | |")
        case.parts()
        if key in ("resnet18", "resnet50", "vit"):
            case.certification(3 if key == "vit" else 6, every=32 if key == "resnet50" else 16)
        if key == "resnet50":
            case.greedy_search()
        wrong += case.wrong
    if wrong:
        sys.exit("\n".join(dict.fromkeys(wrong)))
    print("\nEvery verdict matches the expected ones and the baseline's.")


if __name__ == "__main__":
    main()
