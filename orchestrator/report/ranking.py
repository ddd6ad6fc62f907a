"""Which line is best under one evaluation, and which cannot be told from it."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.report.estimates import Series, grouped
from tasks.core.statistics import all_paired_p_values, holm

ALPHA = 0.05


@dataclass(frozen=True)
class PairedTest:
    best: Series
    other: Series
    lead: float
    p_value: float
    adjusted: float

    @property
    def is_level(self) -> bool:
        return self.lead <= 1e-12


@dataclass(frozen=True)
class Ranking:
    tests: list[PairedTest] = field(default_factory=list)
    """Of the best against each of the others, from the second best down."""

    @property
    def best(self) -> list[Series]:
        """None if all are level, since nothing then stands out."""
        level = [test.other for test in self.tests if test.is_level]
        return [] if len(level) == len(self.tests) else [self.tests[0].best, *level]

    @property
    def best_or_tied(self) -> list[Series]:
        return [test.best for test in self.tests[:1]] + [test.other for test in self.tests if test.adjusted >= ALPHA]


def rank(rivals: list[Series], metric: str, lowest_wins: bool = False) -> Ranking:
    """The best is picked from the data, so Holm's correction runs over all pairs, not just those with the best."""
    scored = [(series.scores[metric].dropna(), series) for series in rivals if metric in series.metrics]
    if len(scored) < 2 or not all(scores.index.equals(scored[0][0].index) for scores, _ in scored):
        return Ranking()
    matrix = np.array([scores.to_numpy() for scores, _ in scored], float)
    means = matrix.mean(axis=1)
    order = np.argsort(means * (1 if lowest_wins else -1), kind="stable")
    raw = all_paired_p_values(matrix[order])[np.triu_indices(len(order), 1)]  # the best's pairs come first
    best, *others = order
    return Ranking(
        [
            PairedTest(scored[best][1], scored[other][1], float(abs(means[best] - means[other])), p_value, adjusted)
            for other, p_value, adjusted in zip(others, raw.tolist(), holm(raw).tolist(), strict=False)
        ]
    )


def ranks_models(all_series: list[Series]) -> bool:
    """Strategies are ranked within a model. Models are, where each has one strategy or sweeps are compared."""
    lines = {series.line for series in all_series}
    methods = grouped(lines, lambda line: (line.dataset, line.model))
    return any(line.sweep for line in lines) or all(len(own) == 1 for own in methods.values())


def rivals_among(column: list[Series], across_models: bool) -> list[list[Series]]:
    """For series of one evaluation: the groups that saw the same images under the same threat, and are to be ranked."""
    done = [series for series in column if series.manifests]
    return list(grouped(done, lambda s: (s.fingerprint, s.patched_input, across_models or s.line.model)).values())
