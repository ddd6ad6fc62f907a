"""How an evaluation holds a defence, whose settings stand beside its own in sweep files, ids, titles and columns."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, SerializerFunctionWrapHandler, ValidationError, model_serializer, model_validator
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from tasks.core.errors import InputError, suggest
from tasks.core.registry import DEFENCES
from tasks.core.settings import MaskFill, added_later
from tasks.core.values import Identity
from tasks.defences.base import Defence
from tasks.defences.claims import DEFAULT_DEFENCE
from tasks.evaluations.base import PatchEvaluation

_LEADING_KEYS = ("precision", "patch", "masks", "fill", "patches", "shape", "inference", "defence")
"""The first keys in the title of an evaluation that names its defence. Stored titles rest on this order."""


class _DefenceError(ValueError):
    """A fault in a defence's settings that has already been put into words."""


def _refusal(key: object, message: str) -> ValidationError:
    """Make pydantic's error for a fault at one of the evaluation's keys, so that the key's line can be reported."""
    details: Any = {"type": "value_error", "loc": (key,), "input": None, "ctx": {"error": _DefenceError(message)}}
    return ValidationError.from_exception_data("defence", [details])


class WithDefence(PatchEvaluation):
    """Base class of evaluations that hold a defence, and that are written and dumped with flat keys.

    `{kind: attack, defence: {kind: agree, side: 4}}` and `{kind: attack, defence: agree, side: 4}` are the same.
    """

    defence_class: ClassVar[type[Defence] | None] = None
    """The one defence that this kind of evaluation is for, or None if its key `defence` chooses one."""

    fill: MaskFill = "mean"
    """The colour of a mask. With drop, a ViT's masked tokens are removed instead."""
    defence: Annotated[SkipJsonSchema[Defence], Field(exclude=True)] = added_later(
        DEFAULT_DEFENCE,
        old=DEFAULT_DEFENCE,
        description="The kind of defence. Its settings go beside this key, or under it with its kind.",
    )

    @classmethod
    def setting_fields(cls) -> dict[str, FieldInfo]:
        if cls.defence_class:
            return cls._in_title_order(cls.model_fields, cls.defence_class.model_fields)
        of_built_in_defences = {
            key: field
            for defence in DEFENCES.all().values()
            for key, field in defence.model_fields.items()
            if defence.is_built_in() and key not in defence.report_settings
        }
        return cls._in_title_order(cls.model_fields, of_built_in_defences)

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
        if not isinstance(given, Defence):
            if cls.defence_class and "defence" in own:
                raise _refusal("defence", f"{cls.kind} is itself a defence, so it has no key defence. Remove it.")
            given = cls._written_defence(given, flat)
            flat = {}
        return {"fill": given.fills[0]} | own | flat | {"defence": given}

    @classmethod
    def _written_defence(cls, written: Any, flat: dict[str, Any]) -> Defence:
        """Make the defence from the value of the key `defence`, and from its settings among the evaluation's keys."""
        nested = dict(written) if isinstance(written, dict) else {"kind": written}
        kind = nested.pop("kind", None) or nested.pop("name", None)
        if kind is None:
            raise _refusal("defence", f"a defence needs a kind:. Choose from: {', '.join(DEFENCES.all())}.")
        for key in nested:
            if key in flat:
                raise _refusal(key, f"{key} is given both under defence and beside it. Remove one.")
            if key in ("patch", "fill", "precision"):
                raise _refusal("defence", f"{key} belongs to the evaluation. Write it beside defence, not under it.")
        try:
            defence_class = cls.defence_class or DEFENCES.find(kind)
        except InputError as error:
            raise _refusal("defence", str(error)) from None
        try:
            defence: Defence = defence_class(**nested, **flat)
        except ValidationError as failure:
            raise cls._located(failure, defence_class, flat) from None
        return defence

    @classmethod
    def _located(cls, failure: ValidationError, defence: type[Defence], flat: dict[str, Any]) -> ValidationError:
        """Put a fault in a defence's settings into words, at the evaluation's key under which it was written."""
        # An unknown key is reported first, since a typo may also be why another key is missing.
        first = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = str(first["loc"][0]) if first["loc"] else ""
        if key not in flat:
            return _refusal("defence", defence.explain(first))
        may_mean_another_defence = not cls.defence_class and defence.others_with(key)
        if first["type"] == "extra_forbidden" and not may_mean_another_defence:
            return _refusal(key, f"unknown key '{key}'. {suggest(key, [*defence.model_fields, *cls.setting_fields()])}")
        return _refusal(key, defence.explain(first))

    @model_validator(mode="after")
    def _check_against_defence(self) -> Self:
        defence = self.defence
        if self.fill not in defence.fills:
            choices = " or ".join(defence.fills)
            raise _refusal("fill", f"for the defence {defence.kind}, fill cannot be '{self.fill}'. Choose {choices}.")
        if self.precision == "mixed" and not defence.needs_only_top_class():
            raise _refusal(
                "precision",
                "precision cannot be 'mixed' for a defence that may read confidences, since half precision could move "
                "one across a threshold unnoticed. Choose fp32.",
            )
        for key in type(defence).model_fields:
            if key in type(self).model_fields:
                message = f"{key} is a setting of both {defence.kind} and {self.kind}. Rename the defence's."
                raise _refusal("defence", message)
            if not self.defence_class and key in defence.report_settings and key in defence.model_fields_set:
                raise _refusal(key, f"{key} belongs to the evaluation {defence.kind}, not to {self.kind}. Remove it.")
        return self

    @classmethod
    def explain(cls, error: Any) -> str:
        cause = error.get("ctx", {}).get("error")
        return str(cause) if isinstance(cause, _DefenceError) else super().explain(error)

    @model_serializer(mode="wrap")
    def _flat(self, dump_own: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Dump the evaluation's settings and its defence's as one flat mapping, which validates to the same."""
        left_out = set() if self.defence_class else set(self.defence.report_settings)
        of_defence = self.defence.model_dump(mode="json", exclude=left_out)
        return self._in_title_order(dump_own(self) | {"defence": self.defence.kind}, of_defence)

    def identity(self) -> Identity:
        of_defence = type(self.defence).model_fields
        settings = {key: value for key, value in super().identity().items() if key not in of_defence}
        settings |= self.defence.identity()
        if self.defence_class:
            return settings
        code = self.defence.code()
        if not self.defence.is_built_in() or code["version"] > 1:
            return settings | {"defence_code": code}
        return {"masks": 6} | settings  # stored ids have this key even for a defence without masks

    def _is_in_title(self, key: str, value: Any) -> bool:
        field = type(self.defence).model_fields.get(key)
        if field is None:
            return super()._is_in_title(key, value)
        default = field.get_default(call_default_factory=True)
        is_always_shown = value is not None and key in (*self.defence.levels, "masks")
        return is_always_shown or bool(getattr(self.defence, key) != default)
