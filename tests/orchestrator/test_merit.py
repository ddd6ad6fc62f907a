"""How candidates are ranked from their per-image rows: a model gains nothing by always giving one answer."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tasks.core.registry import EVALUATIONS
from tasks.evaluations.base import Evaluation
from tasks.evaluations.merit import merit_of
from tasks.evaluations.occlusion import PatchDrop

Certify, Detect, Smooth = map(EVALUATIONS.find, ("certify", "detect", "smooth"))


def rows_of(labels, answers, certified=None, **more):
    """Return per-image rows that every built-in evaluation of a classifier can read."""
    labels, answers = np.asarray(labels), np.asarray(answers)
    certified = answers == labels if certified is None else certified
    columns = dict.fromkeys(("undefended", "defended", "prediction"), answers)
    columns |= dict.fromkeys(("certified", "certified_by_margin"), certified)
    return pa.table({"image": list(map(str, range(len(labels)))), "label": labels} | columns | more)


def certified(rows, evaluation=None):
    """Return the rank that these rows earn by certified accuracy. An empty rank cannot win."""
    return merit_of(evaluation or Certify(), "certified_accuracy", rows)["rank"]


class OnlyHits(Evaluation):
    kind = "only_hits"

    def metrics(self, rows):
        return {"accuracy": rows["hit"]}


CLASS_SIZES = st.lists(st.sampled_from([1, 3, 20, 400]), min_size=2, max_size=6)


@given(CLASS_SIZES, st.integers(0, 1))
def test_on_any_balance_of_classes_a_constant_model_is_barred_and_a_right_one_is_not(sizes, favourite):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    for answers, may_win in ((np.full(len(labels), favourite), False), (labels, True)):
        rows = rows_of(labels, answers)
        hits = rows.select(["image", "label"]).append_column("hit", pa.array(answers == labels))
        ranks = [
            certified(rows),
            certified(rows, Smooth()),
            certified(rows.append_column("alert", pa.array(labels < 0)), Detect()),
            merit_of(PatchDrop(drop=0.5), "accuracy", rows)["rank"],
            merit_of(OnlyHits(), "accuracy", hits)["rank"],
        ]
        assert list(map(bool, ranks)) == [may_win] * 5


DIGITS = np.arange(100) % 10


def test_a_model_that_mostly_answers_one_class_gets_no_credit_for_it():
    nearly_always, mostly = (np.where(np.arange(100) < right, DIGITS, 0) for right in (5, 20))
    modest = rows_of(DIGITS, DIGITS, np.arange(100) < 2)
    assert certified(rows_of(DIGITS, nearly_always)) == []
    assert [] < certified(rows_of(DIGITS, mostly, DIGITS == 0)) < certified(modest)


def test_a_detector_that_always_alerts_ranks_below_one_that_certifies_less():
    always = rows_of(DIGITS, DIGITS, alert=DIGITS >= 0)
    sometimes = rows_of(DIGITS, DIGITS, DIGITS < 3, alert=DIGITS > 5)
    assert [] < certified(always, Detect()) < certified(sometimes, Detect())
    also_lopsided = rows_of(DIGITS, np.where(np.arange(100) < 40, DIGITS, 0), alert=DIGITS >= 0)
    assert certified(also_lopsided, Detect())[0] == 0


def test_of_two_that_certify_nothing_the_one_with_more_right_views_is_ahead():
    def with_right_views(right):
        one_mask = [[label] * right + [(label + 1) % 10] * (9 - right) for label in DIGITS]
        return certified(rows_of(DIGITS, DIGITS, DIGITS < 0, one_mask=one_mask))

    assert with_right_views(5) < with_right_views(8)
