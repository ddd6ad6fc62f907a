"""The `attack` evaluation, which gives each image a patch of its own, at a position that the attack method chooses."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import Field, model_validator
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from tasks.attacks.attacked_model import AttackedModel
from tasks.attacks.base import DEFAULT_METHOD, AttackMethod
from tasks.attacks.batch import AttackBatch, CleanImages
from tasks.attacks.goals import ANY_WRONG_LABEL
from tasks.core.arrays import Arrays
from tasks.core.errors import InputError
from tasks.core.registry import ATTACK_METHODS, Registry, register
from tasks.core.settings import added_later
from tasks.core.values import Columns, Identity
from tasks.defences.any_defence import AnyDefence
from tasks.defences.built_in import DoubleMaskingDefence
from tasks.evaluations.attack_evaluation import FALLBACK, AttackEvaluation, attack_declarations
from tasks.evaluations.base import Outcome
from tasks.evaluations.declarations import ACCURACY, Convergence, Declarations, TitlePart
from tasks.evaluations.held_components import WrittenComponent, built_in_fields, refusal
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.target_classes import LEAST_LIKELY, RANDOM, least_likely_classes, random_wrong_classes
from tasks.evaluations.verdicts import verdict_columns, verdict_metrics
from tasks.models.setup import ModelSetup

_CLEAN_COLUMNS = DoubleMaskingDefence().result_columns()
"""The columns for the image without a patch. They are the same for every defence, and null where it has no value."""


@register
class Attack(AttackEvaluation):
    """Attack each image with its own patch, behind any defence or none. Breaking a certificate is a failure."""

    kind = "attack"

    precision: Literal["fp32"] = "fp32"
    """Only fp32, since the attack audits certificates and half precision could give a false alarm."""
    adaptive: bool = added_later(
        True, old=True, description="Whether the attack knows of the defence. If not, it works on the bare model."
    )
    method: Annotated[SkipJsonSchema[AttackMethod], Field(exclude=True)] = added_later(
        DEFAULT_METHOD,
        old=DEFAULT_METHOD,
        description="How patches are searched for. Its settings go beside this key, or under it with its kind.",
    )

    # The method's settings

    @classmethod
    def held_components(cls) -> dict[str, Registry]:
        return super().held_components() | {"method": ATTACK_METHODS}

    @classmethod
    def setting_fields(cls) -> dict[str, FieldInfo]:
        return super().setting_fields() | built_in_fields(ATTACK_METHODS)

    @model_validator(mode="before")
    @classmethod
    def _gather_method(cls, values: Any) -> Any:
        """Replace the keys that belong to the method, whether flat or nested, by the method itself."""
        if not isinstance(values, dict) or isinstance(values.get("method"), AttackMethod):
            return values
        written = WrittenComponent.read(ATTACK_METHODS, "method", values.get("method", DEFAULT_METHOD))
        of_method = written.component_class.model_fields.keys() - cls.model_fields.keys()
        method = written.made({key: value for key, value in values.items() if key in of_method})
        return {key: value for key, value in values.items() if key not in of_method} | {"method": method}

    @classmethod
    def _unknown_key(cls, key: str, defence: type[AnyDefence]) -> str:
        owners = [kind for kind, method in ATTACK_METHODS.all().items() if key in method.model_fields]
        if owners:
            return f"{key} is a setting of method: {' or '.join(owners)}. Remove it, or choose that method."
        return super()._unknown_key(key, defence)

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        for key in type(self.method).model_fields:
            for other in (self, self.defence):
                if key in type(other).model_fields:
                    message = f"{key} is a setting of both {self.method.kind} and {other.kind}. Rename your plug-in's."
                    raise refusal("method", message)
        return self

    def _held_settings(self) -> Columns:
        return {"method": self.method.kind} | self.method.model_dump(mode="json")

    def identity(self) -> Identity:
        of_method = type(self.method).model_fields
        settings = {key: value for key, value in super().identity().items() if key not in of_method}
        code = self.method.code()
        has_first_code = self.method.is_built_in() and code["version"] == 1
        return settings | self.method.identity() | ({} if has_first_code else {"method_code": code})

    def label_parts(self, varying: Collection[str]) -> list[TitlePart]:
        return super().label_parts(set(varying) - self.method.later_settings().keys())

    # Running

    def passes(self, setup: ModelSetup) -> float:
        return self.clean_passes(setup) + self.method.passes() * (self.prediction_views() if self.adaptive else 1)

    def _targets(self, chunk: Chunk, model: AttackedModel) -> np.ndarray:
        """Return the class that the attack aims at on each image."""
        if self.target == RANDOM:
            return random_wrong_classes(chunk.labels, chunk.loaded.setup.outputs, chunk.rngs(self.kind, "target"))
        if self.target == LEAST_LIKELY:
            return least_likely_classes(model.bare().logits(chunk.pixels / 255).cpu().numpy(), chunk.labels)
        return np.full(len(chunk), ANY_WRONG_LABEL if self._target_class is None else self._target_class)

    def _clean_columns(self, model: AttackedModel, clean: CleanImages) -> dict[str, Any]:
        columns = verdict_columns(clean.verdicts or [None] * len(clean.answers), _CLEAN_COLUMNS)
        if clean.verdicts:
            return columns
        return columns | {"undefended": self.bare_predictions(model, clean.pixels), "defended": clean.answers}

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        model = self.attacked_model(chunk.loaded)
        self.seed_own_draws(chunk.rngs(self.kind, "own draws")[0])
        clean = self.clean_images(chunk, model, self._targets(chunk, model))
        is_random = chunk.loaded.setup.model.impurity is not None or model.has_random_purifier(clean.pixels)
        batch = self._attacked(chunk, model, clean, is_random)
        if model.purifier and not is_random and (model.predict(batch.pixels) != batch.answers).any():
            is_random = True  # it draws only now and then, and from a generator of its own
            batch = self._attacked(chunk, model, clean, is_random)
        # A random defence is asked once more, since the answer that ended the attack may have been luck.
        answers = model.predict(batch.pixels) if is_random else batch.answers
        self.audit(chunk, clean.certified & ~clean.withstood(answers), batch.pixels, answers, batch.corners)

        targets = clean.goals.targets
        columns = {
            "attacked": answers,
            "patch_top": batch.corners[:, 0, 0],
            "patch_left": batch.corners[:, 0, 1],
            "target_label": pa.array(targets, mask=targets == ANY_WRONG_LABEL),
            "queries_used": batch.queries,
            "method_used": pa.array(
                np.where(batch.handed_over, FALLBACK, self.method.kind), pa.string(), mask=batch.queries == 0
            ),
        }
        interest = (batch.queries > 0) * (1 + clean.goals.reached_by(answers))
        return Outcome(self._clean_columns(model, clean) | columns, self.gallery(batch.pixels, answers, interest))

    def _attacked(self, chunk: Chunk, model: AttackedModel, clean: CleanImages, is_random: bool) -> AttackBatch:
        """Let the method attack a chunk's images, and return the record of what it achieved."""
        batch = AttackBatch(
            model,
            clean,
            self.defence.patch_shapes(str(self.patch), chunk.size),
            self.defence.patch_count(),
            chunk.rngs(self.kind, self.patch, self.identity().get("masks")),
            self.adaptive,
            is_random,
            chunk.loaded.pulse,
        )
        if len(batch.standing):
            self.method.run(batch)
        if (batch.corners[batch.standing] < 0).any():
            raise InputError(
                f"the attack method {self.method.kind} left an image without a patch, which would count as robust. End "
                "its run with batch.submit for all of batch.standing."
            )
        return batch

    # Results

    @classmethod
    def declarations(cls) -> Declarations:
        convergence = Convergence(
            "A curve that still rises at its end means that more steps or queries would lower the accuracy.",
            "Steps or queries per image",
            metric="attack_success_rate",
            column="queries_used",
        )
        return attack_declarations("defended_accuracy", {"undefended_accuracy": ACCURACY}, convergence)

    def metrics(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        metrics = self.attack_metrics(rows, rows["defended"], rows["attacked"]) | verdict_metrics(rows)
        return {name: metrics[name] for name in self.declarations().in_order(metrics)}

    def tuning_metric(self) -> str:
        return "certified_accuracy" if self.defence.certifies else "attacked_accuracy"
