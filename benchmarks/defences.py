"""Benchmarks of ViT-B with dropped tokens and with windows, against the published loop with filled masks.

Early exit is off. These classifiers differ from the baseline's, so their verdicts are not compared with it.
"""

import argparse
import copy
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.common import spread
from benchmarks.model import BATCH, HEADER, SIZE, VIT, Case, Options
from tasks.core.devices import best_device, device_name
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set, nested_sets
from tasks.models.windows import windowed
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.token_scorers import scorer_for
from tasks.training.backward import Backward, place_for_training
from tasks.training.search import grid_pair, multi_size_pairs, search
from tasks.training.team import Team

PATCH = (32, 32)
WINDOWS = "14x2"


def certificates(case: Case, title: str, scorer: ViewScorer, side: int, images: int) -> None:
    """Time double-masking certification with `side` x `side` masks against the baseline, and print a table row."""
    defence = DoubleMasking(covering_set(SIZE, PATCH, side, scorer.unit(SIZE)).boxes)
    count = BATCH if case.device.type == "cuda" else images
    defence.certify(scorer, case.batch[:1], case.labels[:1])  # warms up
    views = count * covering_set(SIZE, PATCH, side).pairs
    case.race(title, lambda: defence.certify(scorer, case.batch[:count], case.labels[:count], exhaustive=True), views)


def greedy_search(case: Case) -> None:
    """Time the greedy mask search with dropped tokens against the filled-mask baseline, and print a table row."""
    scorer = scorer_for(case.model, drop=True)
    count = BATCH if case.device.type == "cuda" else 4
    coarse, fine, children = nested_sets(SIZE, PATCH, scorer.unit(SIZE))
    boxes = np.vstack([coarse.boxes, fine.boxes])

    def work() -> None:
        scorer.refresh()
        search(scorer, case.batch[:count], case.labels, boxes, lambda losses: multi_size_pairs(losses, children))

    scorer.prepare(case.batch)
    case.race("`greedy` search with `fill: drop`, against filled", work, 26 * count)


def training_steps(case: Case) -> None:
    """Print how much longer a windowed model's training step takes with the worst masks than with random ones.

    Whole steps are timed: the choice of masks, the gradients and the update.
    """
    model = place_for_training(windowed(copy.deepcopy(case.model), WINDOWS), case.device).train()
    scorer = scorer_for(model, guard=False)
    rng = np.random.default_rng(0)
    backward = Backward(scorer, BATCH, Team(), False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9)
    masks = covering_set(SIZE, PATCH, 6, scorer.unit(SIZE))

    def worst() -> np.ndarray:
        scorer.refresh()
        return search(scorer, case.batch, case.labels, masks.boxes, lambda losses: grid_pair(losses, masks))

    def random() -> np.ndarray:
        return rng.integers(len(masks), size=(BATCH, 2))

    def seconds(choose: Callable[[], np.ndarray]) -> float:
        def step() -> None:
            with scorer.training_step(case.batch):
                backward(case.batch, case.labels, masks.boxes[choose()][:, None], seed=0).tolist()
            optimizer.step()

        return case.clock(step)[0]

    ratios = [seconds(worst) / seconds(random) for _ in range(1 + case.options.rounds)][1:]
    print(f"\nAll blocks local, {BATCH} images: a grid_6x6 step takes {spread(ratios)} the time of a rand_6x6 step.")


def main() -> None:
    """Run the benchmarks of dropped tokens and windows on the best device, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--random-weights", action="store_true", help="for a host without downloads")
    given = parser.parse_args()
    device = best_device()
    case = Case(VIT, Options(given.rounds, random_weights=given.random_weights), device)
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}.\n\n{HEADER}")
    case.baseline()
    certificates(case, "3x3 with `fill: drop`, against filled 3x3", scorer_for(case.model, drop=True), 3, 2)
    greedy_search(case)
    for title, local, images in (("three local blocks", 3, 4), ("all blocks local", None, BATCH)):
        scorer = scorer_for(windowed(case.model, WINDOWS, local))
        certificates(case, f"{WINDOWS} windows, {title}, against filled 6x6", scorer, 6, images)
    training_steps(case)


if __name__ == "__main__":
    main()
