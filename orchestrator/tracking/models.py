"""Logs a cell's defended model to MLflow. The logged model holds no pickle, and logging rarely needs PyTorch."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from orchestrator.results.certificates import config_with_best_certificate
from orchestrator.results.model_sources import GivenWeights, sweep_folders
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.provenance import software, version
from orchestrator.store.states import DONE, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.tracking import model_files
from orchestrator.tracking.connection import time_to_upload
from orchestrator.tracking.model_files import TrainedWeights, Weights
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.saved_code import CodeLookup, config_files
from tasks.core.values import ZERO_SHOT

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NAME = "model"
LOADER = "masksweep.pyfunc"
ID_TAG = "masksweep.model_id"
STAMP_TAG = "masksweep.model_stamp"  # a digest of the logged model's config and weights
WHERE_TAG = "masksweep.model_weights"  # SELF_CONTAINED, or the store that the model reads its weights from
SELF_CONTAINED = "with the model, or named by it"
SIGNATURE_VERSION = 2  # raise it when the signature changes, so that models are logged again
MAX_PARAMETER_LENGTH = 6000  # MLflow's limit


class CellModel:
    """A finished cell's model with its best certified defence, ready to be logged to MLflow."""

    def __init__(self, store: Store, sweep: SweepMap, state: CellState) -> None:
        self.store = store
        self.state = state
        self.config = config_with_best_certificate(sweep, state)
        self._code = CodeLookup(sweep_folders(store, sweep))
        self.weights: Weights
        if state.training:
            self.weights = TrainedWeights(str(store), state.training.id, state.training.weights or "")
            weights_identity = state.training.weights
        else:
            given = GivenWeights.of(sweep.models[state.record.model_key], state.record.names["seed"])
            self.weights = given.found_in(str(store))
            weights_identity = repr(given)  # with the recorded path, so that moving the store logs nothing again
        self.stamp = digest_of([json.dumps(self.config), weights_identity, SIGNATURE_VERSION])

    @classmethod
    def of(cls, store: Store, sweep: SweepMap, state: CellState) -> "CellModel | None":
        """Return a cell's model, or None if the cell is unfinished, is a tuning candidate, or has no classifier."""
        record = state.record
        if state.status != DONE or not state.manifests or record.candidate or record.model_key not in sweep.models:
            return None
        return cls(store, sweep, state) if sweep.models[record.model_key]["config"]["num_classes"] else None

    def is_logged(self, run: "Run", upload: bool) -> bool:
        """Return whether this exact model is already logged to an MLflow run, with weights that can still be loaded.

        If `upload` is set, a logged model that only points to weights in the store does not count.
        """
        where = run.data.tags.get(WHERE_TAG)
        is_reachable = where == SELF_CONTAINED or (not upload and where == str(self.store))
        return run.data.tags.get(STAMP_TAG) == self.stamp and is_reachable

    def _weights_to_upload(self) -> bytes | None:
        """Return the model's weights as the content of a safetensors file, to upload to an MLflow server.

        Returns None if the weights can be downloaded from a hub or rebuilt from a seed, or if they come from a file
        that cannot be loaded on this machine.
        """
        if self.state.training:
            return self.store.read(self.state.training, layout.WEIGHTS)
        origin = self.weights.origin if isinstance(self.weights, GivenWeights) else None
        is_published = origin is None or (origin.kind != "path" and not origin.adapter and ZERO_SHOT not in self.config)
        if isinstance(self.weights, GivenWeights) and not is_published:
            from orchestrator.results.model_export import given_weights  # imports PyTorch

            with suppress(InputError):  # the file, or the model's module, is not on this machine
                return given_weights(self.config, self.weights, self._code)
        return None

    def _write(self, folder: Path, run_id: str, model_id: str) -> None:
        """Write all files of the MLflow model into a folder, apart from the weights."""
        from mlflow import pyfunc
        from mlflow.models import Model, ModelSignature
        from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec
        from mlflow.utils.environment import _PythonEnv

        images = TensorSpec(np.dtype(object), (-1,))  # MLflow passes any array for this, so pixels and files both fit
        labels = TensorSpec(np.dtype(np.int64), (-1,))
        params = ParamSchema([ParamSpec(model_files.DETAILS, "boolean", False)])
        signature = ModelSignature(Schema([images]), Schema([labels]), params)
        model = Model(NAME, run_id, signature=signature, model_id=model_id)
        pyfunc.add_to_model(model, LOADER, data=model_files.DATA_FOLDER, python_env="python_env.yaml")
        model.save(str(folder / "MLmodel"))
        _PythonEnv.current().to_yaml(str(folder / "python_env.yaml"))
        # masksweep itself is left out: it is not on PyPI, where its name could fetch a stranger's package.
        versions = software()["versions"]
        pins = [f"{name}=={versions[name].partition('+')[0]}\n" for name in ("torch", "torchvision", "timm", "pillow")]
        optional = [*self.config.get("packages", ())]
        if ZERO_SHOT in self.config and not self.state.training:  # its head may have to be made again
            optional += ["transformers", "sentencepiece"]
        pins += [f"{name}\n" if version(name) == "unknown" else f"{name}=={version(name)}\n" for name in optional]
        (folder / "requirements.txt").write_text("".join(pins))
        data = folder / model_files.DATA_FOLDER
        model_files.write_note(data, self.weights)
        for name, content in config_files(self.config).items():
            Files(str(data)).write(name, content)

    def _params(self) -> dict[str, str]:
        """Return the model's MLflow parameters: its cell, its defence and its certificate."""
        accuracy = self.config["certified_accuracy"]
        params = {key: str(value) for key, value in self.config["defence"].items()}
        params["cell"] = self.state.record.label
        params["certified_accuracy"] = "not certified" if accuracy is None else str(accuracy)
        if self.config["certificate"]:
            params["certificate"] = " ".join(self.config["certificate"])[:MAX_PARAMETER_LENGTH]
        return params

    def log(self, client: "MlflowClient", run: "Run", upload: bool) -> None:
        """Log the model to an MLflow run, in place of any earlier one. `upload` sends the weights to a server too.

        The tags that mark the model as logged are set last, so that an interrupted attempt is made again.
        """
        from mlflow.entities import LoggedModelOutput, RunTag

        run_id = run.info.run_id
        delete_model(client, run)
        logged = client.create_logged_model(run.info.experiment_id, NAME, run_id, params=self._params())
        client.log_batch(run_id, tags=[RunTag(ID_TAG, logged.model_id), RunTag(STAMP_TAG, "")])
        own_artifacts = (self.store.files.local_folder() / layout.MLFLOW_ARTIFACTS).as_uri()
        in_store = logged.artifact_location.startswith(f"{own_artifacts}/")
        with tempfile.TemporaryDirectory() as folder:
            self._write(Path(folder), run_id, logged.model_id)
            weights = self._weights_to_upload() if upload and not in_store else None
            if weights:
                Path(folder, model_files.DATA_FOLDER, layout.WEIGHTS).write_bytes(weights)
            with time_to_upload(len(weights or b"")):
                client.log_model_artifacts(logged.model_id, folder)
        if in_store and isinstance(self.weights, TrainedWeights):
            data = Path(url2pathname(urlsplit(logged.artifact_location).path), model_files.DATA_FOLDER)
            model_files.link_weights(data, self.store, self.weights)
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        where = SELF_CONTAINED if upload or in_store else str(self.store)
        client.log_batch(run_id, tags=[RunTag(WHERE_TAG, where), RunTag(STAMP_TAG, self.stamp)])


def delete_model(client: "MlflowClient", run: "Run") -> None:
    """Delete an MLflow run's logged model, if any. MLflow only hides it, so a registered version keeps working."""
    from mlflow.exceptions import MlflowException

    model_id = run.data.tags.get(ID_TAG)
    if not model_id:
        return
    try:
        client.delete_logged_model(model_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
