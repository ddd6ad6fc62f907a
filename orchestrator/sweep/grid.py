"""Validates a sweep file and expands its axes. Reads no data and no weights."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames
from orchestrator.sweep.document import Document, Value
from orchestrator.sweep.parents import Parent, read_parent
from orchestrator.sweep.recipes import RecipeSpace
from orchestrator.sweep.resources import Resources
from orchestrator.sweep.tuning import MAX_TRIALS, Tuning, read_tuning
from orchestrator.sweep.validating import MAX_CELLS, Pairs, Scalars, located, read_evaluations, take_patch, validated
from tasks.core import user_code
from tasks.core.errors import suggest
from tasks.core.registry import DATASETS, STRATEGIES, UserCode
from tasks.core.settings import Settings, spelling
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.evaluations.base import Evaluation
from tasks.evaluations.published import PUBLISHED
from tasks.models.model import Model
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe

MAX_STEPS = 1_000_000
S = TypeVar("S", bound=Settings)


@dataclass(frozen=True, eq=False)
class Entry(Generic[S]):
    """One dataset, model or strategy, with what it overrides."""

    name: str
    settings: S
    at: Value
    train: Pairs = field(default_factory=dict)
    patch: str | None = None
    preprocess: dict[str, Any] = field(default_factory=dict)
    parent: Parent | None = None


@dataclass(frozen=True)
class GridCell:
    dataset: Entry[Dataset]
    model: Entry[Model]
    strategy: Entry[Strategy]
    seed: int
    recipe: Recipe
    patch: str | None
    training_patch: str | None
    space: RecipeSpace
    """The recipes that this one is among."""

    def names(self) -> CellNames:
        return CellNames(dataset=self.dataset.name, model=self.model.name, strategy=self.strategy.name, seed=self.seed)


@dataclass(frozen=True)
class Grid:
    name: str
    document: Document
    cells: list[GridCell]
    """With `tuning`, one for each seed of each search, whose recipe is still to be chosen."""
    excluded: list[CellNames]
    evaluations: list[tuple[Evaluation, Value]]
    resources: Resources
    published: str | None
    tuning: Tuning | None
    store: Store | None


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
    RecipeSpace(value.mapping(), value)  # a typo counts even where another entry overrides it
    return value.mapping()


def _preprocess(pairs: Pairs) -> dict[str, Any]:
    if "preprocess" not in pairs:
        return {}
    value = pairs.pop("preprocess")
    valid = validated(Preprocess, value.mapping(), value)
    return {key: getattr(valid, key) for key in valid.model_fields_set}


def _overrides(pairs: Pairs) -> dict[str, Any]:
    return {"preprocess": _preprocess(pairs), "train": _train(pairs), "patch": take_patch(pairs)}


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
    settings = validated(cls, pairs, at, ("name", "kind", "train", "patch", "preprocess"))
    if cls is Dataset and "path" not in pairs:
        at.refuse(
            f"unknown dataset '{name}'. {suggest(name, DATASETS.all().keys() - {cls.kind})} For your own "
            "images, add path:."
        )
    return Entry(cls.kind if spelling(name) == spelling(cls.kind) else name, settings, at, **overrides)


def _model(at: Value, sweep: str, store: Store | None) -> Entry[Model]:
    pairs = at.mapping("name")
    name, overrides = _name(pairs, at, "arch"), _overrides(pairs)
    parent = None
    if "weights" in pairs and isinstance(pairs["weights"].content, dict):
        parent = read_parent(pairs.pop("weights"), sweep, store)
    pairs.setdefault("arch", Value(parent.config["architecture"] if parent else name, at.where))
    for key in {"arch", "weights"} & pairs.keys():
        pairs[key] = Value(pairs[key].path(), pairs[key].where)
    settings = validated(Model, pairs, at, ("name", "train", "patch", "preprocess"))
    return Entry(name, settings, at, **overrides, parent=parent)


def _strategy(at: Value) -> Entry[Strategy]:
    pairs = at.mapping("name")
    name, train = _name(pairs, at, "kind"), _train(pairs)
    kind = pairs.pop("kind", Value(name, at.where))
    with located(kind):
        cls = STRATEGIES.find(kind.content)
    settings = validated(cls, pairs, at, ("name", "kind", "train"))
    return Entry(cls.kind if spelling(name) == spelling(cls.kind) else name, settings, at, train)


def _entries(values: Value, read: Callable[[Value], Entry[S]]) -> list[Entry[S]]:
    entries: dict[str, Entry[S]] = {}
    for value in values.each():
        entry = read(value)
        if entries.setdefault(entry.name, entry) is not entry:
            value.refuse(f"'{entry.name}' is listed twice. Remove one, or give it another name:.")
    return list(entries.values())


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


def _check_search(tune: Value, tuning: Tuning, cells: list[GridCell]) -> None:
    if not any(cell.space.dimensions for cell in cells):
        tune.refuse("there is nothing to tune. Give a list or a range under train, like lr: [1e-4, 1e-3, 1e-2].")
    for cell in cells:
        if cell.dataset.settings.holdout is None:
            cell.dataset.at.refuse(
                f"tune scores its candidates on a part of the training split. Write {{name: {cell.dataset.name}, "
                "holdout: 10%}."
            )
        if tuning.settings.trials is None and len(cell.space.corners) > MAX_TRIALS:
            tune.refuse(f"the grid has over {MAX_TRIALS:,} candidates, the limit. Add trials:, like trials: 16.")


def expand(document: Document, store: Store | None = None) -> Grid:
    """The store holds the cells that models start from, and a search's decisions so far."""
    root, (name, top) = document.root, document.check()
    _load_user_code(document, models := _entries(top["models"], lambda value: _model(value, name, store)))

    def given(key: str, default: Any) -> Value:
        return top.get(key) or Value(default, root.where)

    datasets = _entries(top["datasets"], lambda value: _dataset(value, Path(document.base)))
    for_all = _preprocess(top)
    datasets = [replace(dataset, preprocess=for_all | dataset.preprocess) for dataset in datasets]
    strategies = _entries(given("strategies", "pretrained"), _strategy)
    seeds = list(dict.fromkeys(validated(Scalars, {"seeds": seed}, seed).seeds for seed in given("seeds", 0).each()))
    evaluations, patch, train = read_evaluations(given("evaluations", "certify")), take_patch(top), _train(top)
    tuning = None
    if given("tune", None).content is not None:
        tuning = read_tuning(top["tune"], [evaluation for evaluation, _ in evaluations])
    resources = validated(Resources, given("resources", None).mapping(), given("resources", None))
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
        space = RecipeSpace(merged, root)
        if tuning is None:
            space.refuse_ranges("needs tune:. Add that, or give a list of values.")
        elif tuning.settings.trials is None:
            space.refuse_ranges("needs a number of candidates. Add trials: to tune, like trials: 16.")
        recipes = space.corners[: 1 if tuning else None]
        if len(cells) + len(recipes) * len(seeds) > most:
            root.refuse(too_many)
        for (recipe, training_patch), seed in itertools.product(recipes, seeds):
            cell = GridCell(
                dataset, model, strategy, seed, recipe, model.patch or dataset.patch or patch, training_patch, space
            )
            if any(all(cell.names().get(key) in hits for key, hits in rule.items()) for rule in rules):
                excluded.append(cell.names())
            else:
                cells.append(cell)
    if not cells:
        top["exclude"].refuse("exclude removes every cell. Narrow it.")
    if tuning:
        _check_search(top["tune"], tuning, cells)
    return Grid(name, document, cells, excluded, evaluations, resources, published.plain(), tuning, store)
