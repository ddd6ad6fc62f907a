"""From a sweep file's values to settings, with each complaint at its line."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import ValidationError

from orchestrator.sweep.document import Value
from tasks.core.errors import InputError, suggest
from tasks.core.registry import EVALUATIONS
from tasks.core.settings import Count, Patch, Settings
from tasks.evaluations.base import Evaluation

MAX_CELLS = 100_000
MAX_EVALUATIONS = 2_000
S = TypeVar("S", bound=Settings)
Pairs = dict[str, Value]


class Scalars(Settings):
    patch: Patch | None = None
    seeds: Count = 0


@contextmanager
def located(at: Value, about: str = "") -> Iterator[None]:
    """Give the science's complaints a file and a line."""
    try:
        yield
    except InputError as error:
        at.refuse(f"{about}: {error}" if about else error)


def validated(cls: type[S], pairs: Pairs, at: Value, also: tuple[str, ...] = ()) -> S:
    try:
        return cls(**{key: value.plain() for key, value in pairs.items()})
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        culprit = pairs.get(str(error["loc"][0]), at) if error["loc"] else at
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
            culprit.refuse(f"unknown key '{error['loc'][0]}'. {suggest(error['loc'][0], [*cls.model_fields, *also])}")
        culprit.refuse(cls.explain(error))


def combinations(pairs: Pairs, at: Value, most: int) -> Iterator[Pairs]:
    axes = [value.each() if isinstance(value.content, list) else [value] for value in pairs.values()]
    if (count := math.prod(map(len, axes))) > most:
        at.refuse(f"these lists make {count:,} combinations, over the limit of {most:,}. Split the sweep.")
    return (dict(zip(pairs, values, strict=True)) for values in itertools.product(*axes))


def take_patch(pairs: Pairs) -> str | None:
    value = pairs.pop("patch", None)
    return validated(Scalars, {"patch": value}, value).patch if value else None


def read_evaluations(values: Value) -> list[tuple[Evaluation, Value]]:
    found = []
    for at in values.each():
        pairs = at.mapping("kind")
        if (kind := pairs.pop("kind", None) or pairs.pop("name", None)) is None:
            at.refuse(f"an evaluation needs a kind:. {suggest('', EVALUATIONS.all())}")
        with located(kind):
            cls = EVALUATIONS.find(kind.content)
        levels = {key: Value([Value(level, at.where) for level in each], at.where) for key, each in cls.levels.items()}
        found += [(validated(cls, one, at), at) for one in combinations(levels | pairs, at, MAX_EVALUATIONS)]
        if len(found) > MAX_EVALUATIONS:
            at.refuse(f"a sweep may have at most {MAX_EVALUATIONS:,} evaluations. Split it.")
    return found
