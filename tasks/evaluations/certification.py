"""The evaluation that every registered defence gets under its own kind, which certifies each image."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import pandas as pd
from pydantic import Field, create_model

from tasks.core.arrays import Arrays
from tasks.core.registry import EVALUATIONS
from tasks.defences.base import Defence
from tasks.defences.claims import RIGHT_OR_ALERT
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import ACCURACY, PERCENT, Declarations, Metric
from tasks.evaluations.defence_evaluation import CertifyingEvaluation
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.verdicts import verdict_columns

_OTHER_MEASURES = {
    "alert": "alert_rate",
    "certified_by_margin": "certified_by_margin_accuracy",
    "certified_positions": "certified_positions",
}
"""The metric that is the mean of each column which only some defences have."""


class Certification(CertifyingEvaluation):
    """Certifies a model behind one defence. `certification_class` makes a subclass for each."""

    defence_class: ClassVar[type[Defence]]

    @classmethod
    def declarations(cls) -> Declarations:
        declared = super().declarations()
        if cls.defence_class.promise != RIGHT_OR_ALERT:
            return declared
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
        return Outcome(verdict_columns(self.verdicts(chunk), self.defence.result_columns()), self.examples(chunk))

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        return super().metrics(rows) | {
            name: rows[column] for column, name in _OTHER_MEASURES.items() if column in rows
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the evaluation by its kind, since a class that was made at run time has no name to import."""
        return _blank, (self.kind,), self.__getstate__()


def _blank(kind: str) -> Any:
    return object.__new__(EVALUATIONS.find(kind))


def certification_class(defence: type[Defence], base: type[Certification] = Certification) -> type[Certification]:
    """Make the class of the evaluation that certifies a defence. It has the defence's kind, version and settings."""
    fill = Field(defence.fills[0], description=base.model_fields["fill"].description)
    fields: dict[str, Any] = {"fill": (Literal[defence.fills], fill)}
    # With the defence's module, it counts as built in or as a plug-in alike, and its ids follow the same code.
    made = create_model(
        defence.__name__, __base__=base, __module__=defence.__module__, __doc__=defence.__doc__, **fields
    )
    made.defence_class = defence
    made.kind = defence.kind
    made.version = defence.version
    made.levels = defence.levels
    return made


def certification_of(defence: Defence, **settings: Any) -> Certification:
    """Return the evaluation that certifies this defence. `settings` are the evaluation's own, such as `patch`."""
    certification: Certification = EVALUATIONS.find(defence.kind)(defence=defence, **settings)
    return certification
