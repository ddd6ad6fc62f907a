"""The `smooth` evaluation: accuracy and certified accuracy behind derandomised smoothing."""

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
from tasks.evaluations.defence_evaluation import CertifyingEvaluation
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.verdicts import verdict_columns


@register
class Smooth(CertifyingEvaluation):
    """Certify by derandomised smoothing: bands of columns vote, and the true class must win under any patch."""

    kind = "smooth"
    levels = {"band": [19], "stride": [1]}

    band: Pixels = 19
    """The width in pixels of the band of columns that the model sees for each vote."""
    stride: Pixels = 1
    """The pixels from the start of one band to the start of the next."""
    fill: Literal["black", "drop"] = "black"
    """Pixels outside the band are black. With drop, a ViT's tokens outside the band are also removed."""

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
