"""Validates a sweep file and expands it into cells, one per dataset, model, strategy, training recipe and seed.

No data and no weights are read.
"""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames
from orchestrator.sweep.cell_space import CellSpace, Variant
from orchestrator.sweep.document import Document, entry_name
from orchestrator.sweep.entries import (
    Entry,
    read_dataset,
    read_models,
    read_strategy,
    take_preprocess,
    with_distinct_names,
)
from orchestrator.sweep.evaluation_entries import WrittenEvaluation, read_evaluations
from orchestrator.sweep.resources import Resources
from orchestrator.sweep.train_section import merged_train, take_train
from orchestrator.sweep.tune_section import MAX_TRIALS, Tuning, read_tuning
from orchestrator.sweep.validation import MAX_CELLS, Scalars, take_patch, validated
from orchestrator.sweep.values import Value
from tasks.core import user_code
from tasks.core.errors import suggest
from tasks.core.registry import UserCode
from tasks.core.settings import spelling
from tasks.data.dataset import Dataset
from tasks.evaluations.published_results import PUBLISHED
from tasks.models.model import Model
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe

MAX_STEPS = 1_000_000
Exclusion = dict[str, set[Any]]
"""One rule of `exclude:`, as the names that it matches on each axis that it mentions."""


@dataclass(frozen=True)
class GridCell:
    """One combination of a dataset, model, strategy, training recipe and seed, as the sweep file describes it."""

    dataset: Entry[Dataset]
    model: Entry[Model]
    strategy: Entry[Strategy]
    seed: int
    recipe: Recipe
    patch: str | None
    training_patch: str | None
    """The patch size to train for, if `train:` gives one of its own."""
    space: CellSpace
    """All that varies for this dataset, model and strategy."""

    def with_variant(self, variant: Variant) -> "GridCell":
        """Return the cell with other values for the settings that vary."""
        model, strategy, recipe, patch = variant
        return replace(self, model=model, strategy=strategy, recipe=recipe, training_patch=patch)

    def names(self) -> CellNames:
        """Return the names of the cell's dataset, model and strategy, and its seed."""
        return CellNames(dataset=self.dataset.name, model=self.model.name, strategy=self.strategy.name, seed=self.seed)


@dataclass(frozen=True)
class Grid:
    """A validated sweep file, expanded into its cells and the evaluations to run on each of them."""

    name: str
    document: Document
    cells: list[GridCell]
    """With tuning, there is one cell per study and seed, and its recipe has yet to be chosen."""
    excluded: list[CellNames]
    evaluations: list[WrittenEvaluation]
    resources: Resources
    published: str | None
    """The paper whose figures the report shows beside the results."""
    tuning: Tuning | None
    store: Store | None

    @property
    def other_datasets(self) -> list[Entry[Dataset]]:
        """The datasets that evaluations name, to run on in place of a cell's own."""
        return list(dict.fromkeys(written.dataset for written in self.evaluations if written.dataset))


def _read_exclusion(rule: Value, axes: dict[str, list[Any]]) -> Exclusion:
    """Return the datasets, models, strategies or seeds that one rule of a sweep file's `exclude:` names, by key.

    `axes` holds the sweep's own names under the same keys. Any other name raises `InputError`.
    """
    matched: Exclusion = {}
    for key, values in rule.mapping().items():
        if key not in axes:
            values.refuse(f"unknown key '{key}' in exclude. {suggest(key, axes)}")
        for value in values.each():
            names = {name for name in axes[key] if str(name) == str(value.content)}
            if not names:
                names = {name for name in axes[key] if spelling(name) == spelling(value.content)}
            if not names:
                value.refuse(
                    f"this exclude matches nothing: no {key} is '{value.plain()}'. "
                    f"{suggest(value.content, map(str, axes[key]))}"
                )
            matched.setdefault(key, set()).update(names)
    if not matched:
        rule.refuse("this exclude is empty. Name a dataset, model, strategy or seed.")
    return matched


def _is_excluded(cell: GridCell, rules: list[Exclusion]) -> bool:
    if cell.model.parent and cell.dataset.name in cell.model.parent.other_datasets:
        return True
    own = {key: {name} for key, name in cell.names().items()} | {"model": {cell.model.name, cell.model.group}}
    return any(all(own[key] & names for key, names in rule.items()) for rule in rules)


def _load_user_code(document: Document, models: list[Entry[Model]]) -> None:
    """Load a sweep's plug-ins, and copy the source of the user's own modules into `document.modules`.

    The modules copied are those that the plug-ins import, or that a model names in `arch: module:function`.
    """
    plugins = dict(document.plugin_sources())
    names = [name for source in plugins.values() for name in user_code.imported_by(source)]
    names += [model.settings.own_module for model in models if model.settings.own_module]
    user_code.serve(document.base, document.modules)  # an earlier sweep's folder must not shadow this one's
    document.modules = user_code.gather(document.base, names, document.modules)
    UserCode(document.base, plugins, document.modules).load()


def _read_published(value: Value) -> str | None:
    paper = value.plain()
    if paper not in (None, *PUBLISHED):
        value.refuse(f"no published figures are called '{paper}'. {suggest(paper, PUBLISHED)}")
    return paper


def _check_ranges(space: CellSpace, tuning: Tuning | None) -> None:
    """Refuse any range that cannot be tuned."""
    if tuning is None:
        space.refuse_ranges("needs tune:. Add that, or give a list of values.")
    elif tuning.settings.trials is None:
        space.refuse_ranges("needs a number of candidates. Add trials: to tune, like trials: 16.")


def _check_other_datasets(evaluations: list[WrittenEvaluation], datasets: list[Entry[Dataset]]) -> None:
    """Refuse an evaluation's dataset that has the name of one under `datasets:`, since results are shown by name."""
    names = {dataset.name for dataset in datasets}
    for other in (written.dataset for written in evaluations):
        if other and other.name in names:
            other.at.refuse(
                f"'{other.name}' is already under datasets:. Leave dataset: out to evaluate on that one, or give this "
                f"one another name, as in {{name: {other.name}-2, kind: {other.settings.kind}, ...}}."
            )


def _check_cell_count(cells: int, evaluations: int, root: Value) -> None:
    limit = min(MAX_CELLS, MAX_STEPS // evaluations)
    if cells > limit:
        root.refuse(
            f"the grid has more than {limit:,} cells, the limit with {evaluations} evaluations. Split the sweep."
        )


def _check_tuning(tune: Value, tuning: Tuning, cells: list[GridCell]) -> None:
    """Check that hyperparameter tuning has a setting to vary, a holdout to score on, and not too many candidates."""
    if not any(cell.space.dimensions and cell.strategy.settings.trains for cell in cells):
        tune.refuse("there is nothing to tune. Give a list or a range, like train: {lr: [1e-4, 1e-3, 1e-2]}.")
    for cell in cells:
        if cell.dataset.settings.holdout is None:
            cell.dataset.at.refuse(
                f"tune scores its candidates on a part of the training split. Write {{name: {cell.dataset.name}, "
                "holdout: 10%}."
            )
        if tuning.settings.trials is None and len(cell.space.corners) > MAX_TRIALS:
            tune.refuse(f"the grid has over {MAX_TRIALS:,} candidates, the limit. Add trials:, like trials: 16.")


def expand(document: Document, store: Store | None = None) -> Grid:
    """Validate a whole sweep file, load its plug-ins, and expand it into its grid of cells.

    The store is needed to find the earlier trainings that models start from, and what tuning has decided so far.
    """
    root = document.root
    name, top = document.check()

    def given(key: str, default: Any = None) -> Value:
        return top.get(key) or Value(default, root.where)

    # Models come first because they may name the user's modules. The other sections may name plug-ins.
    inherits_seeds = "seeds" not in top and given("tune").content is None
    dataset_names = list(map(entry_name, top["datasets"].each()))
    models = with_distinct_names(
        model
        for value in top["models"].each()
        for model in read_models(value, name, dataset_names, store, inherits_seeds)
    )
    _load_user_code(document, models)
    datasets = with_distinct_names(read_dataset(value, Path(document.base)) for value in top["datasets"].each())
    preprocess = take_preprocess(top)
    datasets = [replace(dataset, preprocess=preprocess | dataset.preprocess) for dataset in datasets]
    strategies = with_distinct_names(map(read_strategy, given("strategies", "pretrained").each()))
    seeds = list(dict.fromkeys(validated(Scalars, {"seeds": seed}, seed).seeds for seed in given("seeds", 0).each()))
    evaluations = read_evaluations(given("evaluations", "certify"), Path(document.base))
    _check_other_datasets(evaluations, datasets)
    sweep_patch = take_patch(top)
    train = take_train(top)
    tuning = None
    if given("tune").content is not None:
        tuning = read_tuning(top["tune"], [written.evaluation for written in evaluations], Path(document.base))
    resources = validated(Resources, given("resources").mapping(), given("resources"))
    published = _read_published(given("published"))
    axes: dict[str, list[Any]] = {
        "dataset": [dataset.name for dataset in datasets],
        "model": list(dict.fromkeys(name for model in models for name in (model.group, model.name))),
        "strategy": [strategy.name for strategy in strategies],
        "seed": list(dict.fromkeys([*seeds, *(model.seed for model in models if model.seed is not None)])),
    }
    rules = [_read_exclusion(rule, axes) for rule in top["exclude"].each()] if given("exclude").content else []

    _check_cell_count(len(datasets) * len(models) * len(strategies) * len(seeds), len(evaluations), root)
    cells: list[GridCell] = []
    excluded = []
    for dataset, model, strategy in itertools.product(datasets, models, strategies):
        space = CellSpace(model, strategy, merged_train(train, dataset.train, model.train, strategy.train), root)
        _check_ranges(space, tuning)
        variants = space.corners[:1] if tuning and strategy.settings.trains else space.corners
        own_seeds = seeds if model.seed is None else [model.seed]
        _check_cell_count(len(cells) + len(variants) * len(own_seeds), len(evaluations), root)
        patch = model.patch or dataset.patch or sweep_patch
        for variant, seed in itertools.product(variants, own_seeds):
            cell = GridCell(dataset, variant.model, variant.strategy, seed, variant.recipe, patch, variant.patch, space)
            if _is_excluded(cell, rules):
                excluded.append(cell.names())
            else:
                cells.append(cell)
    if not cells:
        given("exclude").refuse("exclude removes every cell. Narrow it.")
    if tuning:
        _check_tuning(top["tune"], tuning, cells)
    return Grid(name, document, cells, excluded, evaluations, resources, published, tuning, store)
