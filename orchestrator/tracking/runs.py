"""Finds, creates and updates the MLflow runs of one sweep, without ever logging anything twice."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from orchestrator.console.redaction import redact
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tracking.connection import EXPERIMENT_VARIABLE, all_pages
from orchestrator.tracking.measurements import Measurement, is_history
from orchestrator.tracking.origins import source_tags

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Run

# Every run has one of these two tags, whose value is the run's key.
CELL_TAG = "masksweep.cell"  # a cell's id
GROUP_TAG = "masksweep.group"  # a tuning study's key, or the key of the sweep's report

SWEEP_TAG = "masksweep.sweep"
CREATED_TAG = "masksweep.mirrored"
STATE_TAG = "masksweep.state"  # a digest of what the run was last updated to show


def _milliseconds(seconds: float | None = None) -> int:
    """Convert seconds since 1970 to MLflow's milliseconds. The default is the present."""
    return round(1000 * (time.time() if seconds is None else seconds))


class SweepRuns:
    """The MLflow experiment and runs of one sweep, with a cache of what each run already holds.

    Args:
        client: The connection to MLflow.
        sweep: The sweep, whose experiment is created or restored if need be.
        artifacts: Where a new experiment keeps its artifacts, or None to let the server choose.
    """

    def __init__(self, client: "MlflowClient", sweep: SweepMap, artifacts: str | None) -> None:
        self._client = client
        self._sweep = sweep
        self.experiment = self._open_experiment(artifacts)
        self.known = self._find()
        """Each run by its key, as this process last saw it."""
        self._points: dict[str, dict[str, dict[int, float]]] = {}
        """The values that are logged already, by run id, metric key and MLflow step. Ended runs are dropped."""

    def _open_experiment(self, artifacts: str | None) -> str:
        """Return the id of the sweep's MLflow experiment, after creating or restoring it if need be."""
        name = os.environ.get(EXPERIMENT_VARIABLE) or self._sweep.name
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            tags = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not traces
            return self._client.create_experiment(name, artifacts, tags)
        if experiment.lifecycle_stage != "active":
            self._client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _find(self, query: str = "") -> dict[str, "Run"]:
        """Return the newest MLflow run of each of the sweep's cells, studies and report, and delete the older ones.

        Older ones exist because restoring an experiment also revives the deleted runs of earlier trainings.
        """
        found = all_pages(self._client.search_runs, experiment_ids=[self.experiment], filter_string=query)
        newest_first = sorted(found, key=lambda run: -int(run.data.tags.get(CREATED_TAG, run.info.start_time)))
        runs: dict[str, Run] = {}
        for run in newest_first:
            key = run.data.tags.get(CELL_TAG) or run.data.tags.get(GROUP_TAG)
            is_of_this_sweep = run.data.tags.get(SWEEP_TAG, self._sweep.name) == self._sweep.name
            if not key or not is_of_this_sweep:
                continue
            if key in runs:
                self._client.delete_run(run.info.run_id)
            else:
                runs[key] = run
        return runs

    def fetch(self, tag: str, key: str) -> "Run | None":
        """Ask MLflow for the sweep's run whose tag `tag` has the value `key`, and return it, or None if there is none.

        The cache is bypassed, since another process may have created or changed the run.
        """
        return self._find(f"tags.`{tag}` = '{key}'").get(key)

    def create(self, tag: str, key: str, name: str, start: float | None = None) -> "Run":
        """Create and return an MLflow run whose tag `tag` has the value `key`, so that `fetch` can find it later.

        `start` is the run's start time, in seconds since 1970.
        """
        tags = {tag: key, SWEEP_TAG: self._sweep.name, CREATED_TAG: str(_milliseconds())}
        return self._client.create_run(self.experiment, _milliseconds(start), tags | source_tags(self._sweep), name)

    def is_current(self, key: str, content_digest: str) -> bool:
        """Return whether an MLflow run is known to exist and needs no update.

        Args:
            key: What identifies the run: a cell's id, or the key of a tuning study or of the report.
            content_digest: A hash of what the run should now hold, to compare with the one that `mark_updated` saved.
        """
        return key in self.known and self.known[key].data.tags.get(STATE_TAG) == content_digest

    def notice_other_writers(self, key: str, fetched: "Run") -> None:
        """Discard the cached metric points of a freshly fetched run, if another process has updated that run."""
        known = self.known.get(key)
        if known is None or known.data.tags.get(STATE_TAG) != fetched.data.tags.get(STATE_TAG):
            self._points.pop(fetched.info.run_id, None)

    def log(
        self, run: "Run", measured: Iterable[Measurement], params: Mapping[str, object], tags: dict[str, str]
    ) -> None:
        """Log those of the metrics, parameters and tags that a run does not have yet.

        MLflow refuses to change a parameter, and stores a point twice if it is logged twice.
        """
        from mlflow.entities import Param, RunTag

        new_params = [
            Param(key, redact(value)[:500])
            for key, value in params.items()
            if value is not None and key not in run.data.params
        ]
        new_tags = [RunTag(key, value) for key, value in tags.items() if run.data.tags.get(key) != value]
        self._client.log_batch(run.info.run_id, self._new_metrics(run, measured), new_params, new_tags)

    def _new_metrics(self, run: "Run", measured: Iterable[Measurement]) -> list["Metric"]:
        """Return the metric points that a run lacks or has with an outdated value, and note them as logged."""
        from mlflow.entities import Metric

        logged = self._points.setdefault(run.info.run_id, {})
        new = []
        for key, value, step, moment in measured:
            if key not in logged:
                logged[key] = self._logged_values(run, key)
            if step not in logged[key] or (logged[key][step] != value and not is_history(key)):
                logged[key][step] = value
                new.append(Metric(key, value, _milliseconds(moment), step))
        return new

    def _logged_values(self, run: "Run", key: str) -> dict[int, float]:
        """Read from MLflow the latest value at each step of one of a run's metrics."""
        history = self._client.get_metric_history(run.info.run_id, key) if key in run.data.metrics else []
        return {point.step: point.value for point in sorted(history, key=lambda point: point.timestamp)}

    def mark_updated(self, key: str, run: "Run", status: str, content_digest: str, end: float | None = None) -> None:
        """Finish updating an MLflow run: set its status, and tag it with `content_digest`.

        `content_digest` is a hash of what the run now holds, by which `is_current` later tells that nothing changed.
        """
        run_id = run.info.run_id
        if status == "RUNNING":
            self._client.update_run(run_id, status)
        else:
            self._client.set_terminated(run_id, status, _milliseconds(end))
            self._points.pop(run_id, None)
        self._client.set_tag(run_id, STATE_TAG, content_digest)  # last, so that an interrupted update is made again
        self.known[key] = self._client.get_run(run_id)
