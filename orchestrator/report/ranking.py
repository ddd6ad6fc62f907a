"""Finds the best of several results, and tests which of the others are significantly worse on the same images."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.report.estimates import PooledResult, grouped
from tasks.core.statistics import all_paired_p_values, holm

ALPHA = 0.05  # the significance level


@dataclass(frozen=True)
class PairedTest:
    """A significance test of the best result against one other, paired by image."""

    best: PooledResult
    other: PooledResult
    lead: float
    """How much better the best result's mean is."""
    p_value: float
    adjusted: float
    """The p-value after Holm's correction for multiple comparisons."""

    @property
    def is_equal(self) -> bool:
        """Whether the two results have the same mean, apart from rounding error."""
        return self.lead <= 1e-12


@dataclass(frozen=True)
class Ranking:
    """The outcome of comparing several results on one metric: the best, tested against each of the others."""

    tests: list[PairedTest] = field(default_factory=list)
    """The tests, from the second best result down. Empty if the results could not be compared."""

    @property
    def best(self) -> list[PooledResult]:
        """The results that share the best mean, or an empty list if all are equal and so none stands out."""
        equal = [test.other for test in self.tests if test.is_equal]
        return [] if len(equal) == len(self.tests) else [self.tests[0].best, *equal]

    @property
    def best_or_tied(self) -> list[PooledResult]:
        """The best result, followed by those that are not significantly worse."""
        if not self.tests:
            return []
        return [self.tests[0].best, *(test.other for test in self.tests if test.adjusted >= ALPHA)]


def rank(rivals: list[PooledResult], metric: str, lowest_wins: bool = False) -> Ranking:
    """Find the result with the best mean of a metric, and test it against each of the others, image by image.

    The ranking is empty unless at least two results have the metric, all on the same images. Because the best is
    chosen from the data, Holm's correction covers all pairs of results, and not only the pairs that include the best.
    """
    results = [result for result in rivals if metric in result.metrics]
    scores = [result.scores[metric].dropna() for result in results]
    if len(results) < 2 or not all(other.index.equals(scores[0].index) for other in scores):
        return Ranking()
    matrix = np.array([row.to_numpy() for row in scores], float)
    means = matrix.mean(axis=1)
    order = np.argsort(means if lowest_wins else -means, kind="stable")
    p_values = all_paired_p_values(matrix[order])[np.triu_indices(len(order), 1)]  # the best's pairs come first
    best, *others = order
    return Ranking(
        [
            PairedTest(results[best], results[other], float(abs(means[best] - means[other])), p_value, adjusted)
            for other, p_value, adjusted in zip(others, p_values.tolist(), holm(p_values).tolist(), strict=False)
        ]
    )


def ranks_across_models(results: list[PooledResult]) -> bool:
    """Return whether a table should rank different models against each other, rather than each model's strategies.

    Models are ranked if each has only one strategy, or if the report compares several sweeps.
    """
    configs = {result.config for result in results}
    by_model = grouped(configs, lambda config: (config.dataset, config.model))
    return any(config.sweep for config in configs) or all(len(methods) == 1 for methods in by_model.values())


def comparable_groups(results: list[PooledResult], across_models: bool) -> list[list[PooledResult]]:
    """Split the finished results in a table column into groups that can fairly be ranked against each other.

    The results in a group were measured on the same images and, if a patch is involved, at the same input size. Unless
    `across_models` is set, they are also of the same model.
    """

    def group_of(result: PooledResult) -> tuple[str | None, ...]:
        return result.fingerprint, result.patched_input_size, None if across_models else result.config.model

    return list(grouped((result for result in results if result.manifests), group_of).values())
