"""One experiment for a sweep, with a run for each cell, each search and the report. Mirroring twice changes nothing."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from orchestrator.console.redaction import redact
from orchestrator.results.searches import SearchResult, search_results
from orchestrator.results.tracking import measurements, origins
from orchestrator.results.tracking.connection import (
    EXPERIMENT_VARIABLE,
    Tracking,
    default_uri,
    import_mlflow,
    time_to_upload,
)
from orchestrator.results.tracking.measurements import Measurement, metric_key
from orchestrator.results.tracking.models import CellModel, delete_model
from orchestrator.results.tracking.relocating import all_pages, open_own_database, tidy_models
from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, RUNNING, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from tasks.core.hashing import digest_of
from tasks.core.values import Curve

if TYPE_CHECKING:
    from mlflow.entities import Metric, Run

CELL_TAG, GROUP_TAG = "masksweep.cell", "masksweep.group"  # a run has one: its cell's id, its search's key or REPORT
STATE_TAG, WEIGHTS_TAG, CREATED_TAG = "masksweep.state", "masksweep.weights_sha256", "masksweep.mirrored"
SWEEP_TAG, SEARCH_TAG, CODES_TAG = "masksweep.sweep", "masksweep.search", "masksweep.evaluation_code"
REPORT, REPORT_FILE = "report", "report.html"
CONTENT_VERSION = 2  # raise it when runs gain something, and earlier ones are brought up to date
_TRAINING_VIEW = "workflowType=machine_learning"  # or the UI's menus are those for traces
_STATUSES = {DONE: "FINISHED", STOPPED: "FINISHED", FAILED: "FAILED", RUNNING: "RUNNING"}


def _milliseconds(seconds: float | None) -> int:
    return round(1000 * (time.time() if seconds is None else seconds))


def _logged_codes(run: "Run") -> dict[str, str]:
    """By kind of evaluation."""
    return json.loads(run.data.tags.get(CODES_TAG, "{}"))


class Mirror:
    def __init__(self, store: Store, sweep: SweepMap, tracking: Tracking) -> None:
        mlflow = import_mlflow()
        self.store, self.sweep, self.entities, self.upload = store, sweep, mlflow.entities, tracking.upload_weights
        folder = store.files.local_folder()
        uri = tracking.uri or default_uri(store)
        own_database, self._is_the_stores = uri.startswith("sqlite:"), uri == default_uri(store)
        self._lock = FileLock(folder / layout.MLFLOW_LOCK) if own_database else nullcontext()
        with self._turn():
            self.client = open_own_database(store) if self._is_the_stores else mlflow.MlflowClient(uri)
            self.experiment = self._experiment((folder / layout.MLFLOW_ARTIFACTS).as_uri() if own_database else None)
            self._runs = self._find_runs()
        self._logged: dict[str, dict[str, dict[int, float]]] = {}
        """For a run that is being followed: each metric's value at each step."""
        self._weights_have_gone = False

    def _turn(self) -> AbstractContextManager[object]:
        """The lock for writing to MLflow. Both it and MLflow would create the folder of a store that is away."""
        self.store.files.wait_until_there()
        return self._lock

    def _experiment(self, artifacts: str | None) -> str:
        name = os.environ.get(EXPERIMENT_VARIABLE) or self.sweep.name
        if (found := self.client.get_experiment_by_name(name)) is None:
            tags = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not traces
            return self.client.create_experiment(name, artifacts, tags)
        if found.lifecycle_stage != "active":
            self.client.restore_experiment(found.experiment_id)
        return found.experiment_id

    def _find_runs(self, query: str = "") -> dict[str, "Run"]:
        """The newest of each. Restoring an experiment revives the runs of earlier trainings, which go again."""
        found = all_pages(self.client.search_runs, experiment_ids=[self.experiment], filter_string=query)
        runs: dict[str, Run] = {}
        for run in sorted(found, key=lambda run: -int(run.data.tags.get(CREATED_TAG, run.info.start_time))):
            key = run.data.tags.get(CELL_TAG) or run.data.tags.get(GROUP_TAG)
            ours = run.data.tags.get(SWEEP_TAG, self.sweep.name) == self.sweep.name
            if key and ours and runs.setdefault(key, run) is not run:
                self.client.delete_run(run.info.run_id)
        return runs

    def _afresh(self, tag: str, key: str) -> "Run | None":
        """`sync` or `ui` may be mirroring the same sweep."""
        return self._find_runs(f"tags.`{tag}` = '{key}'").get(key)

    def _create(self, tag: str, key: str, name: str, start: float | None = None) -> "Run":
        tags = {tag: key, SWEEP_TAG: self.sweep.name, CREATED_TAG: str(_milliseconds(None))}
        return self.client.create_run(
            self.experiment, _milliseconds(start), tags | origins.source_tags(self.sweep), name
        )

    def _is_current(self, key: str, summary: str) -> bool:
        return key in self._runs and self._runs[key].data.tags.get(STATE_TAG) == summary

    def _log(
        self, run: "Run", measured: Iterable[Measurement], params: Mapping[str, object], tags: dict[str, str]
    ) -> None:
        """Only what is new: a parameter cannot change, and a point that is logged twice is stored twice."""
        new = {key: value for key, value in params.items() if value is not None and key not in run.data.params}
        tags = {key: value for key, value in tags.items() if run.data.tags.get(key) != value}
        self.client.log_batch(
            run.info.run_id,
            self._new_metrics(run, measured),
            [self.entities.Param(key, redact(value)[:500]) for key, value in new.items()],
            [self.entities.RunTag(*tag) for tag in tags.items()],
        )

    def _new_metrics(self, run: "Run", measured: Iterable[Measurement]) -> list["Metric"]:
        logged, new = self._logged.setdefault(run.info.run_id, {}), []
        for key, value, step, moment in measured:
            if key not in logged:
                history = self.client.get_metric_history(run.info.run_id, key) if key in run.data.metrics else []
                logged[key] = {point.step: point.value for point in sorted(history, key=lambda point: point.timestamp)}
            if step not in logged[key] or (logged[key][step] != value and not measurements.is_history(key)):
                logged[key][step] = value
                new.append(self.entities.Metric(key, value, _milliseconds(moment), step))
        return new

    def _close(self, key: str, run: "Run", status: str, summary: str, end: float | None = None) -> None:
        run_id = run.info.run_id
        if status == "RUNNING":
            self.client.update_run(run_id, status)
        else:
            self.client.set_terminated(run_id, status, _milliseconds(end))
            self._logged.pop(run_id, None)
        self.client.set_tag(run_id, STATE_TAG, summary)  # last, so that a half-mirrored run is taken up again
        self._runs[key] = self.client.get_run(run_id)

    def cell(self, state: CellState, live_curve: Curve | None = None) -> None:
        record = state.record
        if not state.started and record.id not in self._runs:
            return
        status = _STATUSES.get(state.status, "KILLED")
        stamps = {
            step: [manifest.provenance["finished"], manifest.weights] for step, manifest in state.manifests.items()
        }
        about = [record.label, record.facts, record.selected, str(self.store), CONTENT_VERSION]
        if self._is_current(
            record.id, summary := digest_of([about, status, stamps, state.cause, len(live_curve or ())])
        ):
            return
        with self._turn():
            run = self._run_for(state)
            curve = self.store.table(state.training, layout.CURVES).to_pylist() if state.training else live_curve or []
            measured = [
                *measurements.curve_points(record.stop.curve if record.stop else curve),
                *measurements.results(state),
                *measurements.series(self.sweep, state),
                *measurements.device_use(state),
            ]
            self._log(run, measured, {**record.columns, **record.facts}, self._tags(state, run))
            if len(datasets := origins.datasets(state)) > len(run.inputs.dataset_inputs if run.inputs else ()):
                self.client.log_inputs(run.info.run_id, datasets)
            self._pictures(state, run.info.run_id)
            if run.info.run_name != record.label:
                self.client.update_run(run.info.run_id, name=record.label)
            self._close(record.id, run, status, summary, measurements.span(state)[1] if state.status == DONE else None)

    def _is_outdated(self, run: "Run", state: CellState) -> bool:
        """Logged points cannot be replaced, so a new training needs a fresh run, and so does a series by other code."""
        weights = state.training.weights if state.training else None
        charted = {key.split("/")[1] for key in run.data.metrics if key.startswith("series/")}
        before, now = _logged_codes(run), measurements.series_codes(state)
        edited = any(before[kind] != now[kind] for kind in charted & before.keys() & now.keys())
        return edited or run.data.tags.get(WEIGHTS_TAG, weights) != weights

    def _run_for(self, state: CellState) -> "Run":
        record = state.record
        run, known = self._afresh(CELL_TAG, record.id), self._runs.get(record.id)
        if run is not None and self._is_outdated(run, state):
            delete_model(self.client, run)
            self.client.delete_run(run.info.run_id)
            self._weights_have_gone, run = True, None
        if run is None:
            return self._create(CELL_TAG, record.id, record.label, measurements.span(state)[0])
        if known is None or known.data.tags.get(STATE_TAG) != run.data.tags.get(STATE_TAG):
            self._logged.pop(run.info.run_id, None)
        return run

    def _tags(self, state: CellState, run: "Run") -> dict[str, str]:
        record, training = state.record, state.training
        tags = origins.source_tags(self.sweep) | origins.provenance_tags(state)
        tags[CODES_TAG] = json.dumps(_logged_codes(run) | measurements.series_codes(state))
        if state.cause or "masksweep.cause" in run.data.tags:
            tags["masksweep.cause"] = state.cause[:4000]
        if record.candidate or record.selected:
            outcome = {True: "winner", False: "lost", None: "candidate"}[record.selected]
            tags[SEARCH_TAG] = STOPPED if record.stop else outcome
        if record.candidate:
            tags["mlflow.parentRunId"] = self._search_run(
                record.candidate.search, measurements.span(state)[0]
            ).info.run_id
        tags["weights"] = "" if record.training else record.facts["weights"]
        if training:
            tags["weights"] = f"{self.store}/{layout.step_file(training.id, layout.WEIGHTS)}"
            tags[WEIGHTS_TAG] = training.weights or ""
        return tags

    def _pictures(self, state: CellState, run_id: str) -> None:
        if state.status == RUNNING:
            return
        titles = {step.id: step.title for step in state.record.evaluations} | {state.record.training: "training"}
        with tempfile.TemporaryDirectory() as folder:
            for step, manifest in state.manifests.items():
                for name in (name for name in manifest.files if name.endswith(".png")):
                    Path(folder, metric_key(titles[step], name).replace("/", "_")).write_bytes(
                        self.store.read(manifest, name)
                    )
            if os.listdir(folder):
                with time_to_upload(0):
                    self.client.log_artifacts(run_id, folder, "pictures")

    def model(self, state: CellState) -> None:
        """Once `cell` has mirrored that state."""
        model, key = CellModel.of(self.store, self.sweep, state), state.record.id
        if model is None or model.is_logged(self._runs[key], self.upload):
            return
        with self._turn():
            run = self.client.get_run(run_id := self._runs[key].info.run_id)
            if not model.is_logged(run, self.upload):
                model.log(self.client, run, self.upload)
            self._runs[key] = self.client.get_run(run_id)

    def _search_run(self, key: str, start: float | None = None) -> "Run":
        if key not in self._runs:
            name = f"search {self.sweep.searches[key].label}"
            self._runs[key] = self._afresh(GROUP_TAG, key) or self._create(GROUP_TAG, key, name, start)
        return self._runs[key]

    def _search(self, search: SearchResult) -> None:
        first, won = search.candidates[0].record, search.winner
        if first.candidate is None or (key := first.candidate.search) not in self._runs:
            return
        statuses = {state.status for state in search.candidates}
        status = "FINISHED" if won else "RUNNING" if RUNNING in statuses else "KILLED"
        tags, score = {"masksweep.winner": search.settings(won) if won else ""}, search.score(won) if won else None
        if not self._is_current(key, summary := digest_of([status, tags, score])):
            measured = [] if score is None else [Measurement(metric_key("winner", search.record.metric), score)]
            ends = [end for state in search.candidates if (end := measurements.span(state)[1])]
            with self._turn():
                self._log(self._runs[key], measured, first.names, tags)
                self._close(key, self._runs[key], status, summary, max(ends, default=None))

    @property
    def runs_page(self) -> str:
        """In MLflow's UI."""
        return f"#/experiments/{self.experiment}/runs?{_TRAINING_VIEW}"

    @property
    def report_page(self) -> str | None:
        if (run := self._runs.get(REPORT)) is None:
            return None
        return f"#/experiments/{self.experiment}/runs/{run.info.run_id}/artifacts/{REPORT_FILE}?{_TRAINING_VIEW}"

    def _report(self) -> None:
        """An artifact needs a run, so the sweep has one for its report."""
        page = self.store.files.read(layout.report_page(self.sweep.name))
        if page is None or self._is_current(REPORT, summary := hashlib.sha256(page).hexdigest()):
            return
        with self._turn():
            run = self._afresh(GROUP_TAG, REPORT) or self._create(GROUP_TAG, REPORT, f"report of {self.sweep.name}")
            self._runs[REPORT] = run
            with time_to_upload(len(page)):
                self.client.log_text(run.info.run_id, page.decode(), REPORT_FILE)
            link = f"[The sweep's report]({self.report_page})"
            self.client.set_tag(run.info.run_id, "mlflow.note.content", link)
            if not os.environ.get(EXPERIMENT_VARIABLE):  # that experiment's description is the user's
                self.client.set_experiment_tag(self.experiment, "mlflow.note.content", link)
            self._close(REPORT, run, "FINISHED", summary, run.info.start_time / 1000)

    def everything(self, states: list[CellState]) -> None:
        """Models come last, so that a server which refuses them still gets every number."""
        for state in states:
            self.cell(state)
        for search in search_results(self.sweep, states):
            self._search(search)
        self._report()
        for state in states:
            self.model(state)
        if self._weights_have_gone and self._is_the_stores:
            with self._turn():
                tidy_models(self.store, self.client)
