"""Copies a sweep from the store to MLflow, with a run for each cell, each tuning study and the report."""

import hashlib
import json
import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, RUNNING, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tracking import measurements, origins
from orchestrator.tracking.connection import (
    EXPERIMENT_VARIABLE,
    Tracking,
    default_uri,
    failures_explained,
    import_mlflow,
    time_to_upload,
)
from orchestrator.tracking.measurements import Measurement, metric_key, time_span
from orchestrator.tracking.models import CellModel, delete_model
from orchestrator.tracking.relocation import open_own_database, tidy_models
from orchestrator.tracking.runs import CELL_TAG, GROUP_TAG, SweepRuns
from orchestrator.tuning.summary import StudySummary, study_summaries
from tasks.core.hashing import digest_of
from tasks.core.values import Curve

if TYPE_CHECKING:
    from mlflow.entities import Run

WEIGHTS_TAG = "masksweep.weights_sha256"
CAUSE_TAG = "masksweep.cause"
OUTCOME_TAG = "masksweep.search"  # how a tuning candidate has fared
CODES_TAG = "masksweep.evaluation_code"
REPORT_KEY = "report"
REPORT_FILE = "report.html"
CONTENT_VERSION = 2  # raise this when runs gain something, so that existing runs are brought up to date
_TRAINING_VIEW = "workflowType=machine_learning"  # without this, the UI shows its menus for traces
_STATUSES = {DONE: "FINISHED", STOPPED: "FINISHED", FAILED: "FAILED", RUNNING: "RUNNING"}


def sync_sweep(opened: OpenedSweep, tracking: Tracking) -> "Mirror":
    """Bring MLflow up to date with all that the store holds of a sweep, and return the `Mirror` that wrote it.

    Raises:
        InputError: MLflow could not be updated.
    """

    def mirror_everything() -> Mirror:
        mirror = Mirror(opened.store, opened.sweep, tracking)
        mirror.everything(opened.states)
        return mirror

    with failures_explained(opened.store, tracking.uri):
        return opened.store.files.outlast(mirror_everything)


class Mirror:
    """Writes one sweep's cells, tuning studies, report and models to MLflow. Writing them again changes nothing."""

    def __init__(self, store: Store, sweep: SweepMap, tracking: Tracking) -> None:
        mlflow = import_mlflow()
        self.store = store
        self.sweep = sweep
        self._upload_weights = tracking.upload_weights
        self._has_dropped_a_model = False
        folder = store.files.local_folder()
        uri = tracking.uri or default_uri(store)
        is_sqlite = uri.startswith("sqlite:")
        self._uses_own_database = uri == default_uri(store)
        self._lock = FileLock(folder / layout.MLFLOW_LOCK) if is_sqlite else nullcontext()
        artifacts = (folder / layout.MLFLOW_ARTIFACTS).as_uri() if is_sqlite else None
        with self._write_lock():
            self.client = open_own_database(store) if self._uses_own_database else mlflow.MlflowClient(uri)
            self._runs = SweepRuns(self.client, sweep, artifacts)
        self.experiment = self._runs.experiment

    def _write_lock(self) -> AbstractContextManager[object]:
        """Wait until the store is available, and return the lock to hold while writing to MLflow.

        Without the wait, taking the lock or using MLflow could create an empty folder where a missing store should be.
        """
        self.store.files.wait_until_there()
        return self._lock

    def everything(self, states: list[CellState]) -> None:
        """Write all these cells to MLflow, and then the tuning studies, the report and the models.

        Models come last, so that a server which refuses them still gets every number.
        """
        for state in states:
            self.cell(state)
        for study in study_summaries(self.sweep, states):
            self._update_study(study)
        self._update_report()
        for state in states:
            self.model(state)
        if self._has_dropped_a_model and self._uses_own_database:
            with self._write_lock():
                tidy_models(self.store, self.client)

    # Cells

    def cell(self, state: CellState, live_curve: Curve | None = None) -> None:
        """Bring a cell's MLflow run up to date. `live_curve` is the curve so far of a training that is under way."""
        record = state.record
        if not state.started and record.id not in self._runs.known:
            return
        status = _STATUSES.get(state.status, "KILLED")
        stamps = {
            step: [manifest.provenance["finished"], manifest.weights] for step, manifest in state.manifests.items()
        }
        about = [record.label, record.facts, record.selected, str(self.store), CONTENT_VERSION]
        content_digest = digest_of([about, status, stamps, state.cause, len(live_curve or ())])
        if self._runs.is_current(record.id, content_digest):
            return
        with self._write_lock():
            run = self._cell_run(state)
            measured = [
                *measurements.curve_points(self._curve(state, live_curve)),
                *measurements.results(state),
                *measurements.series(self.sweep, state),
                *measurements.device_use(state),
            ]
            self._runs.log(run, measured, {**record.columns, **record.facts}, self._cell_tags(state, run))
            datasets = origins.datasets(state)
            logged_datasets = run.inputs.dataset_inputs if run.inputs else []
            if len(datasets) > len(logged_datasets):
                self.client.log_inputs(run.info.run_id, datasets)
            self._log_pictures(state, run.info.run_id)
            if run.info.run_name != record.label:
                self.client.update_run(run.info.run_id, name=record.label)
            end = time_span(state).end if state.status == DONE else None
            self._runs.mark_updated(record.id, run, status, content_digest, end)

    def _curve(self, state: CellState, live_curve: Curve | None) -> Curve:
        """Return the training curve of a cell, whether it was stopped early, has finished or is still training."""
        if state.record.stop:
            return state.record.stop.curve
        if state.training:
            return self.store.table(state.training, layout.CURVES).to_pylist()
        return live_curve or []

    def _cell_run(self, state: CellState) -> "Run":
        """Return a cell's MLflow run, creating one if there is none.

        If the cell was trained again or the code behind its charts was edited, its old run is deleted and replaced.
        """
        record = state.record
        run = self._runs.fetch(CELL_TAG, record.id)
        if run is not None:
            if not _is_outdated(run, state):
                self._runs.notice_other_writers(record.id, run)
                return run
            delete_model(self.client, run)
            self.client.delete_run(run.info.run_id)
            self._has_dropped_a_model = True
        return self._runs.create(CELL_TAG, record.id, record.label, time_span(state).start)

    def _cell_tags(self, state: CellState, run: "Run") -> dict[str, str]:
        """Return the tags for a cell's MLflow run. For a tuning candidate, this creates its study's run if need be."""
        record = state.record
        tags = origins.source_tags(self.sweep) | origins.provenance_tags(state)
        tags[CODES_TAG] = json.dumps(_logged_codes(run) | measurements.series_codes(state))
        if state.cause or CAUSE_TAG in run.data.tags:
            tags[CAUSE_TAG] = state.cause[:4000]
        if record.candidate or record.selected:
            outcome = {True: "winner", False: "lost", None: "candidate"}[record.selected]
            tags[OUTCOME_TAG] = STOPPED if record.stop else outcome
        if record.candidate:
            parent = self._study_run(record.candidate.study, time_span(state).start)
            tags["mlflow.parentRunId"] = parent.info.run_id
        tags["weights"] = "" if record.training else record.facts["weights"]
        if state.training:
            tags["weights"] = f"{self.store}/{layout.step_file(state.training.id, layout.WEIGHTS)}"
            tags[WEIGHTS_TAG] = state.training.weights or ""
        return tags

    def _log_pictures(self, state: CellState, run_id: str) -> None:
        """Upload the PNG files of a cell's training and evaluations to its MLflow run, once it has stopped running."""
        if state.status == RUNNING:
            return
        titles = {step.id: step.title for step in state.record.evaluations} | {state.record.training: "training"}
        with tempfile.TemporaryDirectory() as folder:
            for step, manifest in state.manifests.items():
                for name in manifest.files:
                    if name.endswith(".png"):
                        flat_name = metric_key(titles[step], name).replace("/", "_")
                        Path(folder, flat_name).write_bytes(self.store.read(manifest, name))
            if os.listdir(folder):
                with time_to_upload(0):
                    self.client.log_artifacts(run_id, folder, "pictures")

    def model(self, state: CellState) -> None:
        """Log a finished cell's defended model to its MLflow run. Call `cell` with the same state first."""
        key = state.record.id
        model = CellModel.of(self.store, self.sweep, state)
        if model is None or model.is_logged(self._runs.known[key], self._upload_weights):
            return
        run_id = self._runs.known[key].info.run_id
        with self._write_lock():
            run = self.client.get_run(run_id)  # another process may have logged the model meanwhile
            if not model.is_logged(run, self._upload_weights):
                model.log(self.client, run, self._upload_weights)
            self._runs.known[key] = self.client.get_run(run_id)

    # Tuning studies

    def _study_run(self, key: str, start: float | None) -> "Run":
        """Return the MLflow run under which a tuning study's candidates are nested, after creating it if need be."""
        if key not in self._runs.known:
            name = f"search {self.sweep.studies[key].label}"
            self._runs.known[key] = self._runs.fetch(GROUP_TAG, key) or self._runs.create(GROUP_TAG, key, name, start)
        return self._runs.known[key]

    def _update_study(self, study: StudySummary) -> None:
        """Give a tuning study's MLflow run its status, and its winner's hyperparameters and score."""
        first = study.candidates[0].record
        if first.candidate is None or first.candidate.study not in self._runs.known:
            return
        key = first.candidate.study
        winner = study.winner
        if winner:
            status = "FINISHED"
        elif any(state.status == RUNNING for state in study.candidates):
            status = "RUNNING"
        else:
            status = "KILLED"
        tags = {"masksweep.winner": study.settings(winner) if winner else ""}
        score = study.score(winner) if winner else None
        content_digest = digest_of([status, tags, score])
        if self._runs.is_current(key, content_digest):
            return
        measured = [] if score is None else [Measurement(metric_key("winner", study.record.metric), score)]
        ends = [time_span(state).end for state in study.candidates]
        run = self._runs.known[key]
        with self._write_lock():
            self._runs.log(run, measured, first.names, tags)
            self._runs.mark_updated(key, run, status, content_digest, max(filter(None, ends), default=None))

    # The report

    def _update_report(self) -> None:
        """Upload the sweep's HTML report, if it has one, to an MLflow run that exists only to hold it."""
        page = self.store.files.read(layout.report_page(self.sweep.name))
        if page is None:
            return
        content_digest = hashlib.sha256(page).hexdigest()
        if self._runs.is_current(REPORT_KEY, content_digest):
            return
        with self._write_lock():
            name = f"report of {self.sweep.name}"
            run = self._runs.fetch(GROUP_TAG, REPORT_KEY) or self._runs.create(GROUP_TAG, REPORT_KEY, name)
            self._runs.known[REPORT_KEY] = run
            with time_to_upload(len(page)):
                self.client.log_text(run.info.run_id, page.decode(), REPORT_FILE)
            link = f"[The sweep's report]({self.report_page})"
            self.client.set_tag(run.info.run_id, "mlflow.note.content", link)
            if not os.environ.get(EXPERIMENT_VARIABLE):  # the description of a user's own experiment is left alone
                self.client.set_experiment_tag(self.experiment, "mlflow.note.content", link)
            self._runs.mark_updated(REPORT_KEY, run, "FINISHED", content_digest, run.info.start_time / 1000)

    @property
    def runs_page(self) -> str:
        """The address of the list of the sweep's runs, relative to the root of MLflow's UI."""
        return f"#/experiments/{self.experiment}/runs?{_TRAINING_VIEW}"

    @property
    def report_page(self) -> str | None:
        """The address of the sweep's report, relative to the root of MLflow's UI, or None if it has no report."""
        run = self._runs.known.get(REPORT_KEY)
        if run is None:
            return None
        return f"#/experiments/{self.experiment}/runs/{run.info.run_id}/artifacts/{REPORT_FILE}?{_TRAINING_VIEW}"


def _logged_codes(run: "Run") -> dict[str, str]:
    """Read from an MLflow run's tags the hash of the code that ran its evaluations, for each kind of evaluation."""
    return json.loads(run.data.tags.get(CODES_TAG, "{}"))


def _is_outdated(run: "Run", state: CellState) -> bool:
    """Return whether a cell needs a fresh MLflow run, because points that were logged cannot be replaced.

    That is so if the cell was trained again, or if the code behind one of its `series/...` metrics was edited.
    """
    weights = state.training.weights if state.training else None
    was_retrained = run.data.tags.get(WEIGHTS_TAG, weights) != weights
    kinds_with_series = {key.split("/")[1] for key in run.data.metrics if key.startswith("series/")}
    logged = _logged_codes(run)
    current = measurements.series_codes(state)
    was_edited = any(logged[kind] != current[kind] for kind in kinds_with_series & logged.keys() & current.keys())
    return was_retrained or was_edited
