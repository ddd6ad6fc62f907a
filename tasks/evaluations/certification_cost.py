"""Estimates what certifying an image costs, in forward passes and in seconds."""

import math
from typing import Any

import numpy as np

from tasks.core.boxes import remaining_units
from tasks.core.sizes import PIXELS, MaskUnit
from tasks.defences.certifier import SAMPLE_VIEWS, Certifier, Workload, evenly_spaced
from tasks.evaluations.declarations import PassCost
from tasks.evaluations.loaded_model import Chunk
from tasks.models.setup import ModelSetup
from tasks.scoring.fast_paths import seconds
from tasks.scoring.scorer import ViewScorer

EARLY_EXIT_SHARE = 0.55
"""The share of the views that early exit still needs, if half of the images are certified."""


def pass_cost(certifier: Certifier[Any], workload: Workload, setup: ModelSetup, unit: MaskUnit) -> PassCost:
    """Estimate a defence's forward passes per image and per masked view of it.

    Dropped tokens make a view cheaper, and so do transformer blocks that run only once for all of an image's views.
    """
    if unit == PIXELS:
        return PassCost(int(certifier.scores_unmasked))
    kept, kept_are_untouched = remaining_units(workload.sample, setup.size, unit)
    shared_part = (setup.model.anatomy.local_share or 0) if kept_are_untouched else 0
    per_image = 1 if certifier.scores_unmasked else shared_part
    return PassCost(per_image, float(kept.mean()) * (1 - shared_part))


def seconds_per_pass(
    certifier: Certifier[Any], workload: Workload, cost: PassCost, scorer: ViewScorer, chunk: Chunk
) -> float:
    """Time a defence on a few of a chunk's images, without early exit, and return the seconds per forward pass."""
    views_to_time = 16 * scorer.batch_size
    images = min(math.ceil(views_to_time / max(workload.most_views, 1)), len(chunk))
    sample = evenly_spaced(workload.sample, views_to_time)
    boxes, masks = np.unique(sample.reshape(-1, 4), axis=0, return_inverse=True)

    def score_all_views() -> None:
        certifier.certify(scorer, chunk.images[:images], chunk.labels[:images], exhaustive=True)

    def score_sample() -> None:
        for group in scorer.groups(chunk.images[:1], boxes, reuse=False):
            group.score(np.zeros(len(sample), int), *masks.reshape(len(sample), -1).T)

    if workload.most_views <= SAMPLE_VIEWS:
        return seconds(score_all_views, scorer.device) / images / cost.of(workload.most_views)
    return seconds(score_sample, scorer.device) / cost.of(len(sample))
