"""MLflow as a mirror of the store: one experiment a sweep, one run a cell. Mirroring twice changes nothing."""

import importlib
import logging
import os
import re
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Final, cast

from filelock import FileLock

from orchestrator.console.redaction import redact
from orchestrator.results.relocating import follow_the_store
from orchestrator.store import layout
from orchestrator.store.states import DONE, FAILED, RUNNING, STOPPED, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from tasks.core.hashing import digest_of
from tasks.core.values import Curve

if TYPE_CHECKING:
    from mlflow.entities import Metric, Run

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
CELL_TAG, STATE_TAG, WEIGHTS_TAG = "masksweep.cell", "masksweep.state", "masksweep.weights_sha256"
SWEEP_TAG, EXPERIMENT_VARIABLE = "masksweep.sweep", "MLFLOW_EXPERIMENT_NAME"  # sweeps may share that experiment
SEARCH_TAG = "masksweep.search"
CURVES: Final = {
    **{name: f"train/{name}" for name in ("loss", "accuracy", "search_passes", "images_per_second", "lr")},
    **{name: f"holdout/{name}" for name in ("clean_accuracy", "certified_accuracy", "score")},
}
"""Each key of a curve's points, and its metric."""


def default_uri(store: Store) -> str:
    return f"sqlite:///{store.files.local_folder() / layout.MLFLOW_DATABASE}"


def metric_key(title: str, metric: str) -> str:
    """MLflow allows few characters in a key, and no part that looks like a way out of a folder."""
    key = re.sub(r"[^\w .:/-]|\.(?=\.)|(?<=/)[./]", "_", f"{title}/{metric}".replace("%", "pct"))
    return key if len(key) <= 250 else f"{key[:200]}_{digest_of(key)[:8]}/{metric[-40:]}"


def _import_mlflow() -> ModuleType:
    """That takes seconds, and MLflow reads its settings meanwhile."""
    os.environ.update(IMPATIENT | dict(os.environ) | QUIET)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return mlflow


def import_ahead() -> None:
    """All that a mirror will import, for a process that has time to spare. It opens nothing."""
    _import_mlflow()
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")


class Mirror:
    def __init__(self, store: Store, sweep: SweepMap, uri: str | None) -> None:
        mlflow = _import_mlflow()
        self.store, self.sweep, self.entities = store, sweep, mlflow.entities
        folder = store.files.local_folder()
        folder.mkdir(parents=True, exist_ok=True)
        uri = uri or default_uri(store)
        own_database = uri.startswith("sqlite:")
        self._turn: AbstractContextManager[object] = (
            FileLock(folder / layout.MLFLOW_LOCK) if own_database else nullcontext()
        )
        with self._turn:
            self.client = mlflow.MlflowClient(uri)
            if uri == default_uri(store):
                follow_the_store(folder)
            self.experiment = self._experiment((folder / layout.MLFLOW_ARTIFACTS).as_uri() if own_database else None)
            self._runs = self._find_runs()
        self._curve_steps: dict[tuple[str, str], set[int]] = {}

    def _experiment(self, artifacts: str | None) -> str:
        name = os.environ.get(EXPERIMENT_VARIABLE) or self.sweep.name
        if (found := self.client.get_experiment_by_name(name)) is None:
            tags = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not traces
            return self.client.create_experiment(name, artifacts, tags)
        if found.lifecycle_stage != "active":
            self.client.restore_experiment(found.experiment_id)
        return found.experiment_id

    def _find_runs(self, cell: str | None = None) -> dict[str, "Run"]:
        """Each cell's newest run. Restoring an experiment revives the runs of earlier trainings, which go again."""
        found, token = [], None
        while True:
            page = self.client.search_runs(
                [self.experiment], f"tags.`{CELL_TAG}` = '{cell}'" if cell else "", page_token=token
            )
            found += [run for run in page if CELL_TAG in run.data.tags]
            if not (token := page.token):
                break
        runs: dict[str, Run] = {}
        for run in sorted(found, key=lambda run: -run.info.start_time):
            ours = run.data.tags.get(SWEEP_TAG, self.sweep.name) == self.sweep.name
            if ours and runs.setdefault(run.data.tags[CELL_TAG], run) is not run:
                self.client.delete_run(run.info.run_id)
        return runs

    def cell(self, state: CellState, live_curve: Curve | None = None) -> None:
        record = state.record
        if not state.started and record.id not in self._runs:
            return
        status = {DONE: "FINISHED", STOPPED: "FINISHED", FAILED: "FAILED", RUNNING: "RUNNING"}.get(
            state.status, "KILLED"
        )
        stamps = {
            step: [manifest.provenance["finished"], manifest.weights] for step, manifest in state.manifests.items()
        }
        summary = digest_of(
            [record.label, record.facts, str(self.store), status, stamps, state.cause, len(live_curve or ())]
            + [record.selected] * (record.selected is not None)
        )
        if record.id in self._runs and self._runs[record.id].data.tags.get(STATE_TAG) == summary:
            return
        with self._turn:
            run = self._run_for(state)
            run_id, training = run.info.run_id, state.training
            curve = self.store.table(training, layout.CURVES).to_pylist() if training else live_curve or []
            curve = record.stop.curve if record.stop else curve
            values = {**record.columns, **record.facts}
            params = [
                self.entities.Param(k, redact(v)[:500])
                for k, v in values.items()
                if v is not None and k not in run.data.params
            ]
            tags = {"masksweep.cause": state.cause[:4000]} if state.cause or "masksweep.cause" in run.data.tags else {}
            if record.candidate or record.selected:
                outcome = {True: "winner", False: "lost", None: "candidate"}[record.selected]
                tags[SEARCH_TAG] = STOPPED if record.stop else outcome
            tags["weights"] = "" if record.training else record.facts["weights"]
            if training:
                tags["weights"] = f"{self.store}/{layout.step_file(training.id, layout.WEIGHTS)}"
                tags[WEIGHTS_TAG] = training.weights or ""
            metrics = self._new_points(record.id, run_id, curve) + self._new_results(state, run.data.metrics)
            self.client.log_batch(run_id, metrics, params, [self.entities.RunTag(*tag) for tag in tags.items()])
            self._pictures(state, run_id)
            if status == "RUNNING":
                self.client.update_run(run_id, status, record.label)
            else:
                self.client.update_run(run_id, name=record.label)
                self.client.set_terminated(run_id, status)
            self.client.set_tag(run_id, STATE_TAG, summary)  # last, so that a half-mirrored run is taken up again
            self._runs[record.id] = self.client.get_run(run_id)

    def _run_for(self, state: CellState) -> "Run":
        """Looked up afresh, since `sync` or `ui` may be mirroring the same sweep."""
        record = state.record
        run, known = self._find_runs(record.id).get(record.id), self._runs.get(record.id)
        weights = state.training.weights if state.training else None
        if run is not None and run.data.tags.get(WEIGHTS_TAG, weights) != weights:
            self.client.delete_run(run.info.run_id)  # it is being trained again, and logged points cannot be replaced
            run = None
        if run is None:
            self._curve_steps |= {(record.id, name): set() for name in CURVES}
            return self.client.create_run(
                self.experiment, tags={CELL_TAG: record.id, SWEEP_TAG: self.sweep.name}, run_name=record.label
            )
        if known is None or known.data.tags.get(STATE_TAG) != run.data.tags.get(STATE_TAG):
            self._curve_steps = {key: steps for key, steps in self._curve_steps.items() if key[0] != record.id}
        return run

    def _metric(self, key: str, value: float, step: int = 0) -> "Metric":
        return self.entities.Metric(key, value, int(time.time() * 1000), step)

    def _new_points(self, cell: str, run_id: str, curve: Curve) -> list["Metric"]:
        metrics = []
        for name, key in CURVES.items():
            if all(point.get(name) is None for point in curve):
                continue
            if (cell, name) not in self._curve_steps:
                self._curve_steps[cell, name] = {m.step for m in self.client.get_metric_history(run_id, key)}
            logged = self._curve_steps[cell, name]
            metrics += [
                self._metric(key, cast(float, value), point["step"])
                for point in curve
                if point["step"] not in logged and (value := point.get(name)) is not None
            ]
            logged.update(point["step"] for point in curve)
        return metrics

    def _new_results(self, state: CellState, logged: dict[str, float]) -> list["Metric"]:
        values = {"train/seconds": state.training.result["seconds"]} if state.training else {}
        for step in state.record.evaluations:
            if manifest := state.manifests.get(step.id or ""):
                values |= {metric_key(step.title, m["metric"]): m["value"] for m in manifest.result["metrics"]}
        return [self._metric(key, value) for key, value in values.items() if logged.get(key) != value]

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
                self.client.log_artifacts(run_id, folder, "pictures")

    def report(self) -> None:
        """An artifact needs a run, and a sweep has none of its own; so its first cell's run holds the report."""
        page = self.store.files.read(layout.report_page(self.sweep.name))
        run = next((self._runs[cell.id] for cell in self.sweep.cells if cell.id in self._runs), None)
        if page is not None and run is not None:
            with self._turn:
                self.client.log_text(run.info.run_id, page.decode(), "report.html")
                address = f"#/experiments/{self.experiment}/runs/{run.info.run_id}/artifacts/report.html"
                link = f"[The sweep's report]({address})"
                if not os.environ.get(EXPERIMENT_VARIABLE):  # that experiment's description is the user's
                    self.client.set_experiment_tag(self.experiment, "mlflow.note.content", link)

    def everything(self, states: list[CellState]) -> None:
        for state in states:
            self.cell(state)
        self.report()
