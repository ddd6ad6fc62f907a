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
    differences = first - second
    if not differences.any():
        return 1.0
    from scipy import stats

    if np.isin(first, (0, 1)).all() and np.isin(second, (0, 1)).all():
        return float(stats.binomtest(int((differences > 0).sum()), int(np.count_nonzero(differences))).pvalue)
    if np.ptp(differences) == 0:  # the t statistic is undefined, so fall back on the signs
        return min(1.0, 2 * 0.5 ** len(differences))
    return float(stats.ttest_rel(first, second).pvalue)


def holm(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Holm's adjustment, which bounds the chance of any false finding among the tests."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def all_paired_p_values(scores: np.ndarray) -> np.ndarray:
    """`paired_p_value` [models, models] for every two rows of scores [models, images], by matrix products."""
    from scipy import special

    images, products = scores.shape[1], scores @ scores.T
    sums, own = scores.sum(axis=1), np.diag(products)
    lead, squares = sums[:, None] - sums, own[:, None] + own - 2 * products  # the differences' sums, and squares'
    spread = squares - lead**2 / images
    with np.errstate(all="ignore"):
        t_test = 2 * special.stdtr(images - 1, -np.abs(lead) / np.sqrt(spread * images / max(images - 1, 1)))
        discordant = np.rint(squares).astype(int)
        mcnemar = np.minimum(2 * special.bdtr(np.rint((squares - np.abs(lead)) / 2), discordant, 0.5), 1)
    hits = np.asarray(np.isin(scores, (0, 1)).all(axis=1))
    p_values = np.where(both_hits := hits[:, None] & hits, np.where(discordant > 0, mcnemar, 1.0), t_test)
    # Where the differences hardly vary, their spread has been lost to rounding.
    for first, second in np.argwhere(np.triu(~both_hits & (spread <= 1e-6 * (own[:, None] + own)))):
        p_values[first, second] = p_values[second, first] = paired_p_value(scores[first], scores[second])
    return p_values
