"""Derandomised smoothing as an evaluation."""

from dataclasses import replace
from typing import Literal

import pandas as pd

from tasks.core.arrays import Arrays
from tasks.core.registry import register
from tasks.core.settings import Pixels
from tasks.defences.options import DefenceName
from tasks.defences.smoothing import Vote
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import Declarations
from tasks.evaluations.defended import Certifying
from tasks.evaluations.loaded import Chunk
from tasks.evaluations.verdicts import verdict_columns


@register
class Smooth(Certifying):
    """Bands of columns vote. Certified: the true class wins whatever the bands under a patch say."""

    kind = "smooth"
    levels = {"band": [19], "stride": [1]}

    band: Pixels = 19
    """The columns that a view keeps."""
    stride: Pixels = 1
    """Between the bands' starts."""
    fill: Literal["black", "drop"] = "black"
    """drop also removes a ViT's tokens outside the band."""

    def defence_name(self) -> DefenceName:
        return "smooth"

    @classmethod
    def declarations(cls) -> Declarations:
        return replace(super().declarations(), column_groups=None, against_cost=False)

    def is_random(self) -> bool:
        return False

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        return Outcome(verdict_columns(self.verdicts(chunk), Vote.COLUMNS), self.examples(chunk))

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return {
            "defended_accuracy": rows["defended"] == rows["label"],
            "certified_accuracy": rows["certified"],
            "certified_by_margin_accuracy": rows["certified_by_margin"],
        }
