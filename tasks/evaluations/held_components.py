"""Reads a component that an evaluation holds, such as its defence, from the keys of a sweep file.

Such a component is written as a kind, with its settings beside it among the evaluation's own keys, or as a mapping of
its kind and settings.
"""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tasks.core.errors import InputError
from tasks.core.registry import Registry


class WordedError(ValueError):
    """A fault in an evaluation's settings that has already been put into words."""


def refusal(key: object, message: str) -> ValidationError:
    """Make pydantic's error for a fault at one of the evaluation's keys, so that the key's line can be reported."""
    details: Any = {"type": "value_error", "loc": (key,), "input": None, "ctx": {"error": WordedError(message)}}
    return ValidationError.from_exception_data("evaluation", [details])


def built_in_fields(registry: Registry) -> dict[str, FieldInfo]:
    """Return the settings of all of a registry's built-in classes. Where two share a name, the first one's is used."""
    fields: dict[str, FieldInfo] = {}
    for cls in registry.all().values():
        if cls.is_built_in():
            fields |= {key: field for key, field in cls.model_fields.items() if key not in fields}
    return fields


@dataclass(frozen=True)
class WrittenComponent:
    """The value of an evaluation's key such as `defence`: the class that it names, and the settings under the key."""

    key: str
    component_class: Any
    nested: dict[str, Any]

    @classmethod
    def read(cls, registry: Registry, key: str, written: Any) -> Self:
        """Look up the class that the value of `key` names, or raise pydantic's error at that key."""
        nested = dict(written) if isinstance(written, dict) else {"kind": written}
        kind = nested.pop("kind", None) or nested.pop("name", None)
        if kind is None:
            raise refusal(key, f"a {key} needs a kind:. Choose from: {', '.join(registry.all())}.")
        for setting in ("patch", "fill", "precision"):
            if setting in nested:
                raise refusal(key, f"{setting} belongs to the evaluation. Write it beside {key}, not under it.")
        try:
            return cls(key, registry.find(kind), nested)
        except InputError as error:
            raise refusal(key, str(error)) from None

    def made(self, flat: dict[str, Any], component_class: Any = None) -> Any:
        """Make the component, from its nested settings and those in `flat`, which were written beside its key."""
        component_class = component_class or self.component_class
        for setting in self.nested:
            if setting in flat:
                raise refusal(setting, f"{setting} is given both under {self.key} and beside it. Remove one.")
        try:
            return component_class(**self.nested, **flat)
        except ValidationError as failure:
            # An unknown key is reported first, since a typo may also be why another key is missing.
            first = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
            setting = str(first["loc"][0]) if first["loc"] else ""
            raise refusal(setting if setting in flat else self.key, component_class.explain(first)) from None
