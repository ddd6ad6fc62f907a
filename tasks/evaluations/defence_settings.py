"""How an evaluation holds a defence, whose settings stand beside its own in sweep files, ids, titles and columns."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from tasks.core.errors import suggest
from tasks.core.registry import DEFENCES, Registry
from tasks.core.settings import MaskFill, added_later
from tasks.core.values import Columns, Identity
from tasks.defences.any_defence import AnyDefence
from tasks.defences.claims import DEFAULT_DEFENCE
from tasks.evaluations.base import PatchEvaluation
from tasks.evaluations.held_components import WordedError, WrittenComponent, built_in_fields, refusal

_LEADING_KEYS = ("precision", "patch", "masks", "fill", "patches", "shape", "inference", "defence")
"""The first keys in the title of an evaluation that names its defence. Stored titles rest on this order."""


class WithDefence(PatchEvaluation):
    """Base class of evaluations that hold a defence, and that are written and dumped with flat keys.

    `{kind: attack, defence: {kind: agree, side: 4}}` and `{kind: attack, defence: agree, side: 4}` are the same.
    """

    defence_class: ClassVar[type[AnyDefence] | None] = None
    """The one defence that this kind of evaluation is for, or None if its key `defence` chooses one."""

    fill: MaskFill = "mean"
    """The colour of a mask. With drop, a ViT's masked tokens are removed instead."""
    defence: Annotated[SkipJsonSchema[AnyDefence], Field(exclude=True)] = added_later(
        DEFAULT_DEFENCE,
        old=DEFAULT_DEFENCE,
        description="The kind of defence. Its settings go beside this key, or under it with its kind.",
    )

    @classmethod
    def held_components(cls) -> dict[str, Registry]:
        """Return the keys whose values are components with settings of their own, each with its registry."""
        return {} if cls.defence_class else {"defence": DEFENCES}

    @classmethod
    def setting_fields(cls) -> dict[str, FieldInfo]:
        if cls.defence_class:
            return cls._in_title_order(cls.model_fields, cls.defence_class.model_fields)
        only_for_reports = {key for defence in DEFENCES.all().values() for key in defence.report_settings}
        of_defences = {key: field for key, field in built_in_fields(DEFENCES).items() if key not in only_for_reports}
        return cls._in_title_order(cls.model_fields, of_defences)

    @classmethod
    def _in_title_order(cls, own: dict[str, Any], of_defence: dict[str, Any]) -> dict[str, Any]:
        """Merge the evaluation's keys with its defence's, in the order in which titles show them."""
        merged = of_defence | own
        leading: tuple[str, ...] = _LEADING_KEYS
        if cls.defence_class:
            del merged["defence"]
            leading = ("precision", "patch", *(["masks"] if "masks" in of_defence else of_defence), "fill")
        return {key: merged[key] for key in leading if key in merged} | merged

    @model_validator(mode="before")
    @classmethod
    def _gather_defence(cls, values: Any) -> Any:
        """Replace the keys that belong to the defence, whether flat or nested, by the defence itself."""
        if not isinstance(values, dict):
            return values
        own = {key: value for key, value in values.items() if key in cls.model_fields}
        flat = {key: value for key, value in values.items() if key not in own}
        given = own.get("defence", cls.defence_class.kind if cls.defence_class else DEFAULT_DEFENCE)
        if not isinstance(given, AnyDefence):
            if cls.defence_class and "defence" in own:
                raise refusal("defence", f"{cls.kind} is itself a defence, so it has no key defence. Remove it.")
            written = WrittenComponent.read(DEFENCES, "defence", given)
            component_class = cls.defence_class or written.component_class
            unknown = [key for key in flat if key not in component_class.model_fields]
            if unknown:
                raise refusal(unknown[0], cls._unknown_key(unknown[0], component_class))
            given = written.made(flat, component_class)
            flat = {}
        return {"fill": given.fills[0]} | own | flat | {"defence": given}

    @classmethod
    def _unknown_key(cls, key: str, defence: type[AnyDefence]) -> str:
        """Word the error for a key that belongs neither to the evaluation nor to its defence."""
        if not cls.defence_class:
            misplaced = defence.misplaced_setting({"type": "extra_forbidden", "loc": (key,)}, "defence")
            if misplaced:
                return misplaced
        return f"unknown key '{key}'. {suggest(key, {*defence.model_fields, *cls.setting_fields()})}"

    @model_validator(mode="after")
    def _check_against_defence(self) -> Self:
        defence = self.defence
        if self.fill not in defence.fills:
            choices = " or ".join(defence.fills)
            raise refusal("fill", f"for the defence {defence.kind}, fill cannot be '{self.fill}'. Choose {choices}.")
        if self.precision == "mixed" and not defence.needs_only_top_class():
            raise refusal(
                "precision",
                "precision cannot be 'mixed' for a defence that may read confidences, since half precision could move "
                "one across a threshold unnoticed. Choose fp32.",
            )
        for key in type(defence).model_fields:
            if key in type(self).model_fields:
                message = f"{key} is a setting of both {defence.kind} and {self.kind}. Rename the defence's."
                raise refusal("defence", message)
            if not self.defence_class and key in defence.report_settings and key in defence.model_fields_set:
                raise refusal(key, f"{key} belongs to the evaluation {defence.kind}, not to {self.kind}. Remove it.")
        return self

    @classmethod
    def explain(cls, error: Any) -> str:
        cause = error.get("ctx", {}).get("error")
        return str(cause) if isinstance(cause, WordedError) else super().explain(error)

    @model_serializer(mode="wrap")
    def _flat(self, dump_own: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Dump the evaluation's settings and its defence's as one flat mapping, which validates to the same."""
        left_out = set() if self.defence_class else set(self.defence.report_settings)
        of_defence = self.defence.model_dump(mode="json", exclude=left_out)
        own = dump_own(self) | {"defence": self.defence.kind} | self._held_settings()
        return self._in_title_order(own, of_defence)

    def _held_settings(self) -> Columns:
        """Return the kind and settings of any component that the evaluation holds besides its defence."""
        return {}

    def identity(self) -> Identity:
        of_defence = type(self.defence).model_fields
        settings = {key: value for key, value in super().identity().items() if key not in of_defence}
        settings |= self.defence.identity()
        if self.defence_class:
            return settings
        code = self.defence.code()
        if not self.defence.is_built_in() or not self.defence.certifies or code["version"] > 1:
            return settings | {"defence_code": code}
        return {"masks": 6} | settings  # stored ids have this key even for a defence without masks

    def _is_in_title(self, key: str, value: Any) -> bool:
        field = type(self.defence).model_fields.get(key)
        if field is None:
            return super()._is_in_title(key, value)
        default = field.get_default(call_default_factory=True)
        is_always_shown = value is not None and key in (*self.defence.levels, "masks")
        return is_always_shown or bool(getattr(self.defence, key) != default)
