"""The `detect` evaluation: certified detection of patches, by Minority Reports or HiCert."""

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
from tasks.evaluations.defence_evaluation import CertifyingEvaluation, ThreatSettings
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.verdicts import verdict_columns


@register
class Detect(ThreatSettings, CertifyingEvaluation):
    """Certify a detector, which gives a label or an alert: no patch may cause a wrong label without an alert."""

    kind = "detect"
    levels = {"rule": ["minority_reports", "hicert"], "threshold": [0.5, 0.8]}

    precision: Literal["fp32"] = "fp32"
    """Only fp32, since half precision could move a confidence across the threshold unnoticed."""
    rule: AlertRule = "hicert"
    """minority_reports alerts if a masked prediction confidently disagrees; hicert if one disagrees or is unsure."""
    threshold: Share = 0.8
    """The top softmax value that divides confident masked predictions from unsure ones."""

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
        is_correct = rows["undefended"] == rows["label"]
        return {
            "undefended_accuracy": is_correct,
            "defended_accuracy": is_correct & ~rows["alert"],
            "certified_accuracy": rows["certified"],
            "alert_rate": rows["alert"],
        }
