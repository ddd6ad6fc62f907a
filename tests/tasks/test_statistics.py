"""Confidence intervals and paired tests agree with SciPy and with known cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tasks.core.statistics import all_paired_p_values, holm, paired_p_value, wilson_interval


@given(st.integers(1, 5000), st.floats(0, 1))
def test_wilson_agrees_with_scipy(images, share):
    hits = round(images * share)
    expected = stats.binomtest(hits, images).proportion_ci(method="wilson")
    assert wilson_interval(hits / images, images) == pytest.approx(tuple(expected), abs=1e-12)


def test_paired_tests_on_known_cases():
    first, second = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [50, 9, 1, 40], axis=1)
    assert paired_p_value(first, second) == pytest.approx(22 / 1024) == 2 * stats.binom.cdf(1, 10, 0.5)
    assert paired_p_value(first / 2, second / 2) == pytest.approx(stats.ttest_1samp(first - second, 0).pvalue)
    assert paired_p_value(first, first) == 1


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]).tolist() == pytest.approx([0.03, 0.06, 0.06, 0.02])


@pytest.mark.filterwarnings("ignore:Precision loss")
@given(st.integers(0, 999), st.integers(1, 60), st.lists(st.sampled_from([1, 3, 1000]), min_size=1, max_size=4))
def test_all_pairs_at_once_agree_with_one_pair_at_a_time(seed, images, steps):
    """The scores include rows of 0s and 1s, rows of means, a copied row, and a row shifted by a constant."""
    rng = np.random.default_rng(seed)
    rows = [rng.integers(step + 1, size=images) / step for step in steps]
    scores = np.array([*rows, rows[0], rows[0] + 0.25])
    plain = [[paired_p_value(first, second) for second in scores] for first in scores]
    np.testing.assert_allclose(all_paired_p_values(scores), plain, rtol=1e-6, atol=1e-12)
