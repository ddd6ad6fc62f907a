"""Intervals over images, and paired tests between models that saw the same images."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np


def wilson_interval(share: float, images: int, confidence: float = 0.95) -> tuple[float, float]:
    """Takes a share, not a count, because an image's score may be a mean over repeats or seeds.

    Such a mean varies no more than one draw does, so there the interval errs on the wide side.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = share + z**2 / (2 * images)
    half = z * (share * (1 - share) / images + z**2 / (4 * images**2)) ** 0.5
    scale = 1 + z**2 / images
    return min(max((centre - half) / scale, 0.0), share), max(min((centre + half) / scale, 1.0), share)


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Two-sided, from two models' scores [images]: McNemar's exact test for hits and misses, else a paired t-test."""
    from scipy import stats

    differences = first - second
    if not differences.any():
        return 1.0
    if np.isin(first, (0, 1)).all() and np.isin(second, (0, 1)).all():
        return float(stats.binomtest(int((differences > 0).sum()), int(np.count_nonzero(differences))).pvalue)
    if np.ptp(differences) == 0:  # the t statistic is undefined, so fall back on the signs
        return min(1.0, 2 * 0.5 ** len(differences))
    return float(stats.ttest_rel(first, second).pvalue)


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Holm's adjustment, which bounds the chance of any false finding among the tests."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
