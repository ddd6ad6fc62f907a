"""The base class of all validated settings, and the types that parse values such as 25%, 39px and 6x6."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.fields import FieldInfo

from tasks.core.errors import InputError, suggest
from tasks.core.sizes import MAX_MASKS_PER_SIDE, SIZE_PATTERN, Size, check_patch, compact, patch_side, size_of
from tasks.core.values import Identity

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def spelling(name: object) -> str:
    """Normalise a name for comparison, by ignoring letter case, spaces, hyphens and underscores.

    So `CIFAR-10` and `cifar10` are the same name.
    """
    return re.sub(r"[\s_-]+", "", str(name).lower()).replace("\u00d7", "x")


def percent(share: float) -> str:
    """Format a share as a percentage without trailing zeros: 0.024 becomes "2.4%"."""
    return f"{Decimal(str(share)).scaleb(2).normalize():f}%"


def _share(value: Any) -> float:
    """Parse a share, written as 25% or 0.25, into a number from 0 to 1."""
    match = re.fullmatch(f"{_NUMBER}(%?)", compact(value))
    if match:
        share = float(Decimal(match[1]).scaleb(-2 if match[2] else 0))
        if 0 <= share <= 1:
            return share
    raise ValueError(f"{value} is not a share from 0% to 100%. Write it like 25%.")


def _patch(value: Any) -> str:
    """Parse a patch size, and return it in its standard form: "3%", "39px" or "16x64px"."""
    text = compact(value)
    match = re.fullmatch(f"{_NUMBER}%", text)
    if match and 0 < float(match[1]) <= 100:
        return percent(_share(text))
    match = re.fullmatch(f"{SIZE_PATTERN}(px)?", text)
    if match and (match[2] or match[3]):  # a bare number is ambiguous, so it needs a second side or "px"
        height, width = int(match[1]), int(match[2] or match[1])
        if height and width:
            return pixels((height, width))
    if re.fullmatch(_NUMBER, text) and float(text) > 0:
        guess = percent(float(text)) if float(text) < 1 else f"{int(float(text))}px"
        raise ValueError(f"the patch {value} has no unit. Did you mean '{guess}'?")
    raise ValueError(f"{value} is not a patch size. Write a share up to 100% (3%) or pixels (39px, 16x64px).")


def pixels(size: Size) -> str:
    """Format a (height, width) in pixels: "39px" for a square, and otherwise like "16x64px"."""
    return f"{size[0]}px" if size[0] == size[1] else f"{size[0]}x{size[1]}px"


def patch_size(patch: str, image: Size) -> Size:
    """Convert a patch setting such as "3%" or "39px" to a (height, width) in pixels of the model's input.

    A share of the image's area gives a square. Raises `InputError` if the patch is malformed or does not fit.
    """
    try:
        patch = _patch(patch)
    except ValueError as error:
        raise InputError(str(error)) from None
    if patch.endswith("%"):
        side = patch_side(_share(patch), image)
        size = (side, side)
    else:
        size = size_of(patch)
    check_patch(image, size)
    return size


def patch_area(patch: str, image: Size) -> int:
    """Return the most pixels that a patch of any shape may cover, given a patch setting such as "3%" or "39px"."""
    height, width = patch_size(patch, image)
    if not _patch(patch).endswith("%"):
        return height * width
    area = math.floor(Fraction(str(_share(patch))) * image[0] * image[1])
    if not area:
        raise InputError(
            f"{patch} of the model's {image[0]}x{image[1]} px input is under a pixel. Give a larger patch."
        )
    return area


def side_length(side: str, whole: int) -> int:
    """Convert a length such as "25%" or "56px" to pixels, along an image side that is `whole` pixels long."""
    return max(round(_share(side) * whole), 1) if side.endswith("%") else size_of(side)[0]


def _side(value: Any) -> str:
    """Parse the length of a mask's side, and return it in its standard form: "25%" or "56px"."""
    text = compact(value)
    if re.fullmatch(r"0*[1-9]\d{0,5}px", text):
        return pixels(size_of(text))
    if re.fullmatch(f"{_NUMBER}%", text) and _share(text):
        return percent(_share(text))
    raise ValueError(f"{value} is not a side. Write a share of the image's side (25%) or pixels (56px).")


def _pixel_count(value: Any) -> Any:
    return compact(value).removesuffix("px") if isinstance(value, str) else _number(value)


def _masks(value: Any) -> int:
    """Parse the size of a square grid of masks, written as 6 or 6x6, and return the number of masks per side."""
    match = re.fullmatch(SIZE_PATTERN, compact(value))
    if not match or match[2] not in (None, match[1]) or not 1 <= int(match[1]) <= MAX_MASKS_PER_SIDE:
        raise ValueError(f"{value} is not a mask count. Write 1 to {MAX_MASKS_PER_SIDE} masks per side, like 6 or 6x6.")
    return int(match[1])


def _number(value: Any) -> Any:
    """Refuse true and false where a number is expected, since pydantic would take them as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number.")
    return value


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})
Share = Annotated[float, BeforeValidator(_share), _TEXT_OR_NUMBER]
"""A number from 0 to 1, which may be written as a percentage."""
Patch = Annotated[str, BeforeValidator(_patch)]
"""A patch size: a share of the image's area ("3%"), or pixels ("39px", "16x64px")."""
Sides = Annotated[str, BeforeValidator(lambda value: "{}x{}".format(*size_of(value))), _TEXT_OR_NUMBER]
"""A height and a width, written as 14 or 7x14 and kept as "14x14" or "7x14"."""
Masks = Annotated[int, BeforeValidator(_masks), _TEXT_OR_NUMBER]
"""The number of masks per side of the image, written as 6 or 6x6."""
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_number)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_number)]
Budget = Annotated[int, Field(ge=1, lt=2**53), BeforeValidator(_number)]
"""A positive count that may be very large, and may be written like 2e6."""
Side = Annotated[str, BeforeValidator(_side)]
"""A length: a share of the image's side ("25%"), or pixels ("56px")."""
Pixels = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_pixel_count), _TEXT_OR_NUMBER]
"""A positive number of pixels, written as 19 or 19px."""
Rate = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fill = Literal["mean", "black"]
MaskFill = Literal["mean", "black", "drop"]
Precision = Literal["fp32", "mixed"]


def added_later(default: Any, *, old: Any, description: str) -> Any:
    """Declare a new setting without changing the ids of the results that were stored before it existed.

    `old` is the value that behaves as the code did without the setting. At that value, the setting is left out of ids.
    """
    return Field(default, description=description, json_schema_extra={"old": old})


def choices_of(annotation: Any) -> list[str]:
    """Return the words that a setting accepts, by collecting the `Literal` values in its type annotation."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def value_types(annotation: Any) -> set[Any]:
    """Return the Python types that a setting's value can have, apart from None, given its type annotation."""
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if origin is Annotated:
        return value_types(parts[0])
    if origin is Literal:
        return set(map(type, parts)) - {NoneType}
    if origin in (Union, UnionType):
        return set().union(*map(value_types, parts))
    return {origin or annotation} - {NoneType}


class Settings(BaseModel):
    """The base class of validated, immutable settings, which refuse unknown keys and take choices in any case."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, values: Any) -> Any:
        """Replace each loosely spelled choice, such as `Short-Side`, by the spelling that its setting declares."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key, field in cls.model_fields.items():
            if isinstance(values.get(key), str):
                known = {spelling(choice): choice for choice in choices_of(field.annotation)}
                values[key] = known.get(spelling(values[key]), values[key])
        return values

    def identity(self) -> Identity:
        """Return the settings that go into the id of a stored training or evaluation, as JSON values.

        A setting declared with `added_later` is left out while it has its old value.
        """
        values = self.model_dump(mode="json")
        old = self.later_settings()
        return {key: value for key, value in values.items() if key not in old or value != old[key]}

    @classmethod
    def setting_fields(cls) -> dict[str, FieldInfo]:
        """Return pydantic's description of each key that a sweep file can give to this class."""
        return cls.model_fields

    @classmethod
    def later_settings(cls) -> dict[str, Any]:
        """Return the settings declared with `added_later`, each with the value that keeps it out of results' ids."""
        extras = {key: field.json_schema_extra for key, field in cls.setting_fields().items()}
        return {key: extra["old"] for key, extra in extras.items() if isinstance(extra, dict) and "old" in extra}

    @classmethod
    def explain(cls, error: Any) -> str:
        """Turn one of pydantic's validation errors for this class into a message with the cause and a remedy."""
        key = error["loc"][0] if error["loc"] else ""
        if error["type"] == "extra_forbidden":
            return f"unknown key '{error['loc'][-1]}'. {suggest(error['loc'][-1], cls.setting_fields())}"
        if error["type"] == "missing":
            return f"'{key}' is required."
        if error["type"] == "literal_error":
            choices = choices_of(cls.setting_fields()[key].annotation)
            return f"{key} cannot be '{error['input']}'. {suggest(error['input'], choices)}"
        where = ".".join(str(part) for part in error["loc"]) + ": " if key else ""
        if error["type"] == "value_error":
            return f"{where}{error['ctx']['error']}"
        return f"{where}{error['msg'].replace('Input should', 'it should')}, not {error['input']!r:.60}."
