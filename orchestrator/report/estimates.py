"""Groups a sweep's stored evaluations by what was evaluated, and averages their metrics over seeds.

Only seeds are ever averaged. Evaluations that differ in anything else are kept apart.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
import pandas as pd

from orchestrator.report.configurations import Configuration, configurations_of
from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, NOT_APPLICABLE, CellState
from orchestrator.store.steps import Manifest, Store
from orchestrator.store.sweep_map import DATASET_COLUMN, EvaluationRecord, SweepMap
from tasks.core.arrays import Arrays, from_npz
from tasks.core.statistics import wilson_interval
from tasks.evaluations.declarations import ARRAYS_FILE
from tasks.evaluations.phrases import evaluation_name, phrase
from tasks.evaluations.published_results import PUBLISHED, PublishedResult

T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group items into lists by the value of `key`, keeping their order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclass(frozen=True)
class Estimate:
    """A metric's mean over seeds, with its 95% confidence interval over images if the metric has one."""

    value: float
    low: float | None
    high: float | None
    spread: float | None
    """The standard deviation over seeds, or None with a single seed."""
    seeds: int
    images: int


@dataclass(eq=False)
class PooledResult:
    """One evaluation of one model and its training settings, gathered over all the seeds that it was run with."""

    store: Store
    sweep: SweepMap
    config: Configuration
    evaluation: EvaluationRecord
    """The first seed's evaluation, whose settings all the seeds share."""
    states: list[CellState] = field(default_factory=list)
    """The state of each seed's cell."""
    evaluations: list[EvaluationRecord] = field(default_factory=list)
    """Each seed's own evaluation, in the order of `states`."""
    statuses: list[str] = field(default_factory=list)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    """The finished evaluations by step id, so that seeds which share a step count once."""

    @property
    def status(self) -> str:
        """The overall status: done if any seed is done; otherwise not applicable, failed or unfinished."""
        return next((status for status in (DONE, NOT_APPLICABLE, FAILED) if status in self.statuses), "unfinished")

    @property
    def lacks_seeds(self) -> bool:
        """Whether some seeds have finished the evaluation and others have not."""
        return self.status == DONE and set(self.statuses) != {DONE}

    def setting_words(self, without: Collection[str] = ()) -> list[str]:
        """Return the evaluation's settings in words, such as ["5 px patch"], except those named in `without`."""
        return [phrase(part) for part in self.evaluation.parts if part.setting not in without]

    @property
    def settings_label(self) -> str:
        """The evaluation's settings as one label, or "default" if there are none to show."""
        return ", ".join(self.setting_words()) or "default"

    @property
    def settings_in_file_names(self) -> str:
        """The evaluation's settings as its title has them, such as "5px 3x3"."""
        return " ".join(part.text for part in self.evaluation.parts) or "default"

    @property
    def evaluation_name(self) -> str:
        """What a paper would call this kind of evaluation, such as "double masking"."""
        return evaluation_name(self.evaluation.kind, self.sweep.declarations[self.evaluation.kind])

    @property
    def description(self) -> str:
        """The evaluation's name and settings in words."""
        return ", ".join([self.evaluation_name, *self.setting_words()])

    @property
    def trained_on(self) -> str:
        """The name of the cell's own dataset, which is not `config.dataset` if the evaluation names another."""
        return self.states[0].record.names["dataset"]

    @property
    def is_elsewhere(self) -> bool:
        """Whether the evaluation ran on another dataset than its cell's."""
        return any(evaluation.dataset for evaluation in self.evaluations)

    @property
    def row_settings(self) -> tuple[str, ...]:
        """The evaluation's settings that label a row of its tables, and so head no column."""
        return self.evaluation.row.settings if self.evaluation.row else ()

    @property
    def row_name(self) -> str:
        """Those settings in words, such as "double masking, challenger game". It is empty for most evaluations."""
        row = self.evaluation.row
        if row is None:
            return ""
        # The first of the settings is the one that the name stands for.
        return ", ".join(
            [row.name, *(phrase(part) for part in self.evaluation.parts if part.setting in row.settings[1:])]
        )

    def column_words(self, without: str | None = None) -> list[str]:
        """Return the settings that label no row in words, except `without`, and any special meaning of the numbers."""
        row = self.evaluation.row
        return self.setting_words((*self.row_settings, without or "")) + ([row.meaning] if row and row.meaning else [])

    @property
    def split(self) -> str | None:
        """The dataset split that was evaluated, or None if the sweep last ran before splits were recorded."""
        return self.states[0].record.split_of(self.evaluations[0]) if self.states else None

    @property
    def first_manifest(self) -> Manifest:
        """The stored record of the first seed that has finished the evaluation."""
        return next(iter(self.manifests.values()))

    @property
    def fingerprint(self) -> str | None:
        """A hash of the content of the images that were evaluated, or None if no seed has finished."""
        return self.first_manifest.identity["data"] if self.manifests else None

    @property
    def patched_input_size(self) -> str | None:
        """The model's input size if the evaluation involves a patch, and otherwise None.

        Results are ranked against each other only if this is equal, because a patch of the same size in pixels is less
        of a threat to a larger input.
        """
        return self.states[0].record.facts.get("image_size") if self.evaluation.columns.get("patch_h") else None

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the metrics that any finished seed has reported."""
        return list(dict.fromkeys(name for manifest in self.manifests.values() for name in manifest.metrics))

    def scores_of(self, manifest: Manifest) -> pd.DataFrame:
        """Return one seed's per-image scores, with a row per image and a column per metric."""
        table = self.store.table(manifest, layout.SCORES)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        images = pd.Index(columns.pop("image"), dtype=object)
        return pd.DataFrame(columns, index=images)

    def arrays_of(self, manifest: Manifest) -> Arrays:
        """Return the arrays that one seed's evaluation saved, if any."""
        return from_npz(self.store.read(manifest, ARRAYS_FILE)) if ARRAYS_FILE in manifest.files else {}

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The per-image scores averaged over the seeds, with a row per image and a column per metric."""
        frames = list(map(self.scores_of, self.manifests.values()))
        return frames[0] if len(frames) == 1 else pd.concat(frames).groupby(level=0, sort=False).mean()

    def image_labels(self) -> pd.Series:
        """Return the true class number of each labelled image, indexed by the image's name."""
        rows = self.store.table(self.first_manifest, layout.ROWS).select(["image", "label"]).drop_null()
        labels = pd.Series(rows["label"].to_numpy(), rows["image"].to_pylist())
        return labels[~labels.index.duplicated()]

    @cached_property
    def _class_names(self) -> dict[int, str]:
        return self.sweep.class_names(self.states[0].record)

    def class_name(self, output: int) -> str:
        """Return a readable name for the class that one of the model's outputs stands for."""
        name = self._class_names.get(output, f"class {output}")
        return self.sweep.synsets.get(name, name)

    @property
    def trainings(self) -> list[Manifest]:
        """The stored record of each seed's training, for the seeds that have finished training."""
        return [state.training for state in self.states if state.training]

    def training_mean(self, key: Literal["seconds", "search_passes"]) -> float | None:
        """Return the mean over seeds of a training's duration or mask search cost, or None if nothing was trained."""
        values = [training.result[key] for training in self.trainings]
        return sum(values) / len(values) if values else None

    def views_per_image(self) -> float:
        """Return the mean number of masked views that were scored per image, from the evaluation's `passes` column."""
        tables = (self.store.table(manifest, layout.ROWS) for manifest in self.manifests.values())
        return float(np.mean([table["passes"].to_numpy().mean() for table in tables]))

    def estimate(self, metric: str) -> Estimate | None:
        """Return a metric's mean over the finished seeds, with its uncertainty, or None if no seed reported it."""
        found = [manifest.metrics[metric] for manifest in self.manifests.values() if metric in manifest.metrics]
        if not found:
            return None
        values = [seed["value"] for seed in found]
        images = min(seed["n"] for seed in found)
        mean = sum(values) / len(values)
        low, high = wilson_interval(mean, images) if found[0]["ci_low"] is not None else (None, None)
        spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return Estimate(mean, low, high, spread, len(values), images)

    def published(self, metric: str) -> PublishedResult | None:
        """Return a paper's figure for this metric and this result's settings, or None if there is none to compare with.

        A sweep file chooses the paper with its `published` key.
        """
        if self.sweep.published not in PUBLISHED or self.split == "holdout" or self.is_elsewhere:
            return None
        columns = (self.states[0].record.columns if self.states else {}) | self.evaluation.columns
        settings = self.config.columns | columns | {"evaluation": self.evaluation.kind}
        figures = PUBLISHED[self.sweep.published].figures
        return next((figure for figure in figures if figure.metric == metric and figure.applies_to(settings)), None)


def with_row_name(name: str, result: PooledResult) -> str:
    """Add the label of a result's table row, such as an attack's defence, to the name of its configuration."""
    row = result.evaluation.row
    return f"{name}, {row.heading.lower()}: {result.row_name}" if row else name


def _as_its_own_dataset(evaluation: EvaluationRecord) -> EvaluationRecord:
    """Return an evaluation without the words that name its dataset, which a report shows as a dataset of its own."""
    if evaluation.dataset is None:
        return evaluation
    title, label = (text.rpartition("/")[0] for text in (evaluation.title, evaluation.shown))
    columns = {key: value for key, value in evaluation.columns.items() if key != DATASET_COLUMN}
    return replace(evaluation, title=title, label=label, parts=evaluation.parts[:-1], columns=columns)


def pool_seeds(store: Store, sweep: SweepMap, states: list[CellState]) -> list[PooledResult]:
    """Return a sweep's results, with the evaluations that differ only in their seed pooled into one `PooledResult`.

    Tuning candidates are left out, because they were scored on the holdout rather than the test split.
    """
    results: dict[tuple[Configuration, str], PooledResult] = {}
    states = [state for state in states if not state.record.candidate]
    # What varies is judged on the whole sweep, so that a report on a part of it still names those settings.
    tested = [cell for cell in sweep.cells if not cell.candidate]
    configs = dict(zip((cell.id for cell in tested), configurations_of(tested), strict=True))
    has_one_dataset = len({cell.names["dataset"] for cell in tested}) == 1
    for state in states:
        own = configs[state.record.id]
        for evaluation in state.record.evaluations:
            config = own
            if evaluation.dataset:
                name = evaluation.dataset if has_one_dataset else f"{own.dataset} \u2192 {evaluation.dataset}"
                config = replace(own, dataset=name)
            shown = _as_its_own_dataset(evaluation)
            result = results.setdefault((config, shown.title), PooledResult(store, sweep, config, shown))
            result.states.append(state)
            result.evaluations.append(evaluation)
            result.statuses.append(state.status_of(evaluation))
            if evaluation.id in state.manifests:
                result.manifests[evaluation.id] = state.manifests[evaluation.id]
    return list(results.values())
