"""Validates a sweep file and expands its axes. Reads no data and no weights."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from orchestrator.store.sweep_map import CellNames
from orchestrator.sweep.document import Document, Value
from orchestrator.sweep.resources import Resources
from tasks.core import user_code
from tasks.core.errors import InputError, suggest
from tasks.core.registry import DATASETS, EVALUATIONS, STRATEGIES, UserCode
from tasks.core.settings import Count, Patch, Settings, spelling
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.evaluations.base import Evaluation
from tasks.evaluations.published import PUBLISHED
from tasks.models.model import Model
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe

MAX_CELLS = 100_000
MAX_EVALUATIONS = 2_000
MAX_STEPS = 1_000_000
S = TypeVar("S", bound=Settings)
Pairs = dict[str, Value]


class Scalars(Settings):
    patch: Patch | None = None
    seeds: Count = 0


@dataclass(frozen=True, eq=False)
class Entry(Generic[S]):
    """One dataset, model or strategy, with what it overrides."""

    name: str
    settings: S
    at: Value
    train: Pairs = field(default_factory=dict)
    patch: str | None = None
    preprocess: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GridCell:
    dataset: Entry[Dataset]
    model: Entry[Model]
    strategy: Entry[Strategy]
    seed: int
    recipe: Recipe
    patch: str | None
    training_patch: str | None
    axes: tuple[str, ...]
    """The training settings that were given as lists."""

    def names(self) -> CellNames:
        return CellNames(dataset=self.dataset.name, model=self.model.name, strategy=self.strategy.name, seed=self.seed)


@dataclass(frozen=True)
class Grid:
    name: str
    document: Document
    cells: list[GridCell]
    excluded: list[CellNames]
    evaluations: list[tuple[Evaluation, Value]]
    resources: Resources
    published: str | None


@contextmanager
def located(at: Value, about: str = "") -> Iterator[None]:
    """Give the science's complaints a file and a line."""
    try:
        yield
    except InputError as error:
        at.refuse(f"{about}: {error}" if about else error)


def _validate(cls: type[S], pairs: Pairs, at: Value, also: tuple[str, ...] = ()) -> S:
    try:
        return cls(**{key: value.plain() for key, value in pairs.items()})
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        culprit = pairs.get(str(error["loc"][0]), at) if error["loc"] else at
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
            culprit.refuse(f"unknown key '{error['loc'][0]}'. {suggest(error['loc'][0], [*cls.model_fields, *also])}")
        culprit.refuse(cls.explain(error))


def _combinations(pairs: Pairs, at: Value, most: int) -> Iterator[Pairs]:
    axes = [value.each() if isinstance(value.content, list) else [value] for value in pairs.values()]
    if (count := math.prod(map(len, axes))) > most:
        at.refuse(f"these lists make {count:,} combinations, over the limit of {most:,}. Split the sweep.")
    return (dict(zip(pairs, values, strict=True)) for values in itertools.product(*axes))


def _patch(pairs: Pairs) -> str | None:
    value = pairs.pop("patch", None)
    return _validate(Scalars, {"patch": value}, value).patch if value else None


def _recipes(train: Pairs, at: Value) -> list[tuple[Recipe, str | None]]:
    return [
        (_validate(Recipe, {k: v for k, v in pairs.items() if k != "patch"}, at, ("patch",)), _patch(pairs))
        for pairs in _combinations(train, at, MAX_CELLS)
    ]


def _name(pairs: Pairs, at: Value, fallback: str) -> str:
    value = pairs.pop("name", None) or pairs.get(fallback)
    if value is None:
        at.refuse("this entry needs a name:.")
    if not isinstance(value.content, str) or not value.content.strip().isprintable() or not value.content.strip():
        value.refuse("a name must be one line of text.")
    return value.content.strip()


def _train(pairs: Pairs) -> Pairs:
    if "train" not in pairs:
        return {}
    value = pairs.pop("train")
    _recipes(value.mapping(), value)  # a typo counts even where another entry overrides it
    return value.mapping()


def _overrides(pairs: Pairs) -> dict[str, Any]:
    preprocess = {}
    if value := pairs.pop("preprocess", None):
        valid = _validate(Preprocess, value.mapping(), value)
        preprocess = {key: getattr(valid, key) for key in valid.model_fields_set}
    return {"train": _train(pairs), "patch": _patch(pairs), "preprocess": preprocess}


def _dataset(at: Value, base: Path) -> Entry[Dataset]:
    pairs = at.mapping("name")
    name, overrides = _name(pairs, at, "kind"), _overrides(pairs)
    if kind := pairs.pop("kind", None):
        with located(kind):
            cls = DATASETS.find(kind.content)
    else:
        cls = DATASETS.get(name) or Dataset
    for key in set(cls.paths) & pairs.keys():
        pairs[key] = Value(str(base / pairs[key].path()), pairs[key].where)
    settings = _validate(cls, pairs, at, ("name", "kind", "train", "patch", "preprocess"))
    if cls is Dataset and "path" not in pairs:
        at.refuse(
            f"unknown dataset '{name}'. {suggest(name, DATASETS.all().keys() - {cls.kind})} For your own "
            "images, add path:."
        )
    return Entry(cls.kind if spelling(name) == spelling(cls.kind) else name, settings, at, **overrides)


def _model(at: Value) -> Entry[Model]:
    pairs = at.mapping("name")
    name, overrides = _name(pairs, at, "arch"), _overrides(pairs)
    pairs.setdefault("arch", Value(name, at.where))
    for key in {"arch", "weights"} & pairs.keys():
        pairs[key] = Value(pairs[key].path(), pairs[key].where)
    return Entry(name, _validate(Model, pairs, at, ("name", "train", "patch", "preprocess")), at, **overrides)


def _strategy(at: Value) -> Entry[Strategy]:
    pairs = at.mapping("name")
    name, train = _name(pairs, at, "kind"), _train(pairs)
    kind = pairs.pop("kind", Value(name, at.where))
    with located(kind):
        cls = STRATEGIES.find(kind.content)
    settings = _validate(cls, pairs, at, ("name", "kind", "train"))
    return Entry(cls.kind if spelling(name) == spelling(cls.kind) else name, settings, at, train)


def _entries(values: Value, read: Callable[[Value], Entry[S]]) -> list[Entry[S]]:
    entries: dict[str, Entry[S]] = {}
    for value in values.each():
        entry = read(value)
        if entries.setdefault(entry.name, entry) is not entry:
            value.refuse(f"'{entry.name}' is listed twice. Remove one, or give it another name:.")
    return list(entries.values())


def _evaluations(values: Value) -> list[tuple[Evaluation, Value]]:
    found = []
    for at in values.each():
        pairs = at.mapping("kind")
        if (kind := pairs.pop("kind", None) or pairs.pop("name", None)) is None:
            at.refuse(f"an evaluation needs a kind:. {suggest('', EVALUATIONS.all())}")
        with located(kind):
            cls = EVALUATIONS.find(kind.content)
        levels = {key: Value([Value(level, at.where) for level in each], at.where) for key, each in cls.levels.items()}
        found += [(_validate(cls, one, at), at) for one in _combinations(levels | pairs, at, MAX_EVALUATIONS)]
        if len(found) > MAX_EVALUATIONS:
            at.refuse(f"a sweep may have at most {MAX_EVALUATIONS:,} evaluations. Split it.")
    return found


def _exclusion(rule: Value, axes: dict[str, list[Any]]) -> dict[str, set[Any]]:
    """For each axis that the rule names, the names that it matches."""
    matched: dict[str, set[Any]] = {}
    for key, values in rule.mapping().items():
        if key not in axes:
            values.refuse(f"unknown key '{key}' in exclude. {suggest(key, axes)}")
        for value in values.each():
            hits = {name for name in axes[key] if str(name) == str(value.content)}
            hits = hits or {name for name in axes[key] if spelling(name) == spelling(value.content)}
            if not hits:
                value.refuse(
                    f"this exclude matches nothing: no {key} is '{value.plain()}'. "
                    f"{suggest(value.content, map(str, axes[key]))}"
                )
            matched.setdefault(key, set()).update(hits)
    if not matched:
        rule.refuse("this exclude is empty. Name a dataset, model, strategy or seed.")
    return matched


def _load_user_code(document: Document, models: list[Entry[Model]]) -> None:
    plugins = dict(document.plugin_sources())
    names = [name for source in plugins.values() for name in user_code.imported_by(source)]
    names += [arch.partition(":")[0] for model in models if ":" in (arch := model.settings.arch or "")]
    user_code.serve(document.base, document.modules)  # an earlier sweep's folder must not shadow this one's
    document.modules = user_code.gather(document.base, names, document.modules)
    UserCode(document.base, plugins, document.modules).load()


def expand(document: Document) -> Grid:
    root, (name, top) = document.root, document.check()
    _load_user_code(document, models := _entries(top["models"], _model))

    def given(key: str, default: Any) -> Value:
        return top.get(key) or Value(default, root.where)

    datasets = _entries(top["datasets"], lambda value: _dataset(value, Path(document.base)))
    strategies = _entries(given("strategies", "pretrained"), _strategy)
    seeds = list(dict.fromkeys(_validate(Scalars, {"seeds": seed}, seed).seeds for seed in given("seeds", 0).each()))
    evaluations, patch, train = _evaluations(given("evaluations", "certify")), _patch(top), _train(top)
    resources = _validate(Resources, given("resources", None).mapping(), given("resources", None))
    if (published := given("published", None)).plain() not in (None, *PUBLISHED):
        published.refuse(
            f"no published figures are called '{published.plain()}'. {suggest(published.plain(), PUBLISHED)}"
        )
    axes: dict[str, list[Any]] = {"dataset": datasets, "model": models, "strategy": strategies}
    names = {key: [entry.name for entry in entries] for key, entries in axes.items()} | {"seed": seeds}
    rules = [_exclusion(rule, names) for rule in top["exclude"].each()] if given("exclude", None).content else []

    most = min(MAX_CELLS, MAX_STEPS // len(evaluations))
    too_many = f"the grid has more than {most:,} cells, the limit with {len(evaluations)} evaluations. Split the sweep."
    if math.prod(map(len, names.values())) > most:
        root.refuse(too_many)
    cells: list[GridCell] = []
    excluded = []
    for dataset, model, strategy in itertools.product(datasets, models, strategies):
        merged = train | dataset.train | model.train | strategy.train if strategy.settings.trains else {}
        varying = tuple(
            key for key, value in merged.items() if isinstance(value.content, list) and len(value.content) > 1
        )
        recipes = _recipes(merged, root)
        if len(cells) + len(recipes) * len(seeds) > most:
            root.refuse(too_many)
        for (recipe, training_patch), seed in itertools.product(recipes, seeds):
            cell = GridCell(
                dataset, model, strategy, seed, recipe, model.patch or dataset.patch or patch, training_patch, varying
            )
            if any(all(cell.names().get(key) in hits for key, hits in rule.items()) for rule in rules):
                excluded.append(cell.names())
            else:
                cells.append(cell)
    if not cells:
        top["exclude"].refuse("exclude removes every cell. Narrow it.")
    return Grid(name, document, cells, excluded, evaluations, resources, published.plain())
