"""Certified detection as an evaluation."""

from dataclasses import replace
from typing import Literal

import pandas as pd

from tasks.core.arrays import Arrays
from tasks.core.registry import register
from tasks.core.settings import Share
from tasks.defences.detection import Detection
from tasks.defences.options import AlertRule, DefenceName
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import ACCURACY, PERCENT, Declarations, Metric
from tasks.evaluations.defended import Certifying, WithThreats
from tasks.evaluations.loaded import Chunk
from tasks.evaluations.verdicts import verdict_columns


@register
class Detect(WithThreats, Certifying):
    """Answer with the unmasked label or an alert. Certified: no patch gets a wrong label past the alert."""

    kind = "detect"
    levels = {"rule": ["minority_reports", "hicert"], "threshold": [0.5, 0.8]}

    precision: Literal["fp32"] = "fp32"
    """Nothing guards a confidence in half precision."""
    rule: AlertRule = "hicert"
    threshold: Share = 0.8
    """For a view's top softmax value."""

    def defence_name(self) -> DefenceName:
        return "detect"

    @classmethod
    def declarations(cls) -> Declarations:
        declared = super().declarations()
        metrics = {
            "certified_accuracy": replace(ACCURACY, label="certified detection accuracy"),
            "alert_rate": Metric("alert rate", PERCENT, better="lower", hits=True),
        }
        return replace(
            declared,
            metrics=declared.metrics | metrics,
            against_cost=False,
            side_by_side=declared.side_by_side | {"alert_rate": "Alert rate"},
            answer="undefended",
        )

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        return Outcome(verdict_columns(self.verdicts(chunk), Detection.COLUMNS), self.examples(chunk))

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        right = rows["undefended"] == rows["label"]
        return {
            "undefended_accuracy": right,
            "defended_accuracy": right & ~rows["alert"],
            "certified_accuracy": rows["certified"],
            "alert_rate": rows["alert"],
        }
