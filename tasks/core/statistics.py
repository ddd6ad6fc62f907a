"""Confidence intervals for accuracies, and paired significance tests between models that saw the same images."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np


def wilson_interval(share: float, images: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the Wilson confidence interval (low, high) of an accuracy that was measured on this many images.

    `share` is the accuracy, from 0 to 1. It may be a mean over several repeats or seeds, in which case the interval
    errs on the wide side.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = share + z**2 / (2 * images)
    half = z * (share * (1 - share) / images + z**2 / (4 * images**2)) ** 0.5
    scale = 1 + z**2 / images
    return min(max((centre - half) / scale, 0.0), share), max(min((centre + half) / scale, 1.0), share)


def are_hits(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two models' scores are all 0 or 1, as those of one seed's accuracy are."""
    return bool(np.isin(first, (0, 1)).all() and np.isin(second, (0, 1)).all())


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value for a difference between two models' scores [images] on the same images.

    Scores that are all 0 or 1 get McNemar's exact test, and any others a paired t-test.
    """
    differences = first - second
    if not differences.any():
        return 1.0
    from scipy import stats

    if are_hits(first, second):
        return float(stats.binomtest(int((differences > 0).sum()), int(np.count_nonzero(differences))).pvalue)
    if np.ptp(differences) == 0:  # the t statistic is undefined, so fall back on the signs
        return min(1.0, 2 * 0.5 ** len(differences))
    return float(stats.ttest_rel(first, second).pvalue)


def paired_interval(first: np.ndarray, second: np.ndarray, confidence: float = 0.95) -> tuple[float, float] | None:
    """Return a confidence interval for the mean of `first - second`, two models' scores [images] on the same images.

    Scores that are all 0 or 1 get Agresti and Min's interval, and any others Student's. The result is None if those
    others differ by the same amount on every image, which leaves their spread unknown.
    """
    differences = first - second
    if are_hits(first, second):
        images = len(differences) + 2
        gained, lost = (differences > 0).sum() + 0.5, (differences < 0).sum() + 0.5
        centre = (gained - lost) / images
        error = (gained + lost - (gained - lost) ** 2 / images) ** 0.5 / images
        half = NormalDist().inv_cdf((1 + confidence) / 2) * error
        return float(max(centre - half, -1)), float(min(centre + half, 1))
    if np.ptp(differences) == 0:
        return None
    from scipy import stats

    low, high = stats.ttest_rel(first, second).confidence_interval(confidence)
    return float(low), float(high)


def holm(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Adjust p-values by Holm's method, which bounds the chance of any false finding among all the tests."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def all_paired_p_values(scores: np.ndarray) -> np.ndarray:
    """Return the p-values [models, models] of the paired tests between all rows of scores [models, images].

    The values are those of `paired_p_value`, but are computed together by matrix products, which is much faster.
    """
    from scipy import special

    images = scores.shape[1]
    products = scores @ scores.T
    sums = scores.sum(axis=1)
    norms = np.diag(products)  # each model's sum of squared scores
    # For each pair of models: the sums of their differences, of the squared differences, and of the squared deviations.
    lead = sums[:, None] - sums
    squares = norms[:, None] + norms - 2 * products
    spread = squares - lead**2 / images
    with np.errstate(all="ignore"):
        t_test = 2 * special.stdtr(images - 1, -np.abs(lead) / np.sqrt(spread * images / max(images - 1, 1)))
        discordant = np.rint(squares).astype(int)
        mcnemar = np.minimum(2 * special.bdtr(np.rint((squares - np.abs(lead)) / 2), discordant, 0.5), 1)
    is_binary = np.asarray(np.isin(scores, (0, 1)).all(axis=1))
    both_binary = is_binary[:, None] & is_binary
    p_values = np.where(both_binary, np.where(discordant > 0, mcnemar, 1.0), t_test)
    # Where the differences hardly vary, their spread has been lost to rounding, so those pairs are tested one by one.
    for first, second in np.argwhere(np.triu(~both_binary & (spread <= 1e-6 * (norms[:, None] + norms)))):
        p_values[first, second] = p_values[second, first] = paired_p_value(scores[first], scores[second])
    return p_values
