"""A cell's defended model as an MLflow model. Writing one takes no PyTorch, and none holds a pickle."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from orchestrator.results.certificates import certificates_of
from orchestrator.results.tracking import model_files
from orchestrator.results.tracking.connection import time_to_upload
from orchestrator.results.tracking.model_files import GivenWeights, TrainedWeights, Weights
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.provenance import software
from orchestrator.store.states import DONE, CellState
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.saved_code import CodeSearch, config_files
from tasks.defences.claims import best_first, with_claim

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NAME, LOADER = "model", "masksweep.pyfunc"
ID_TAG, STAMP_TAG, WHERE_TAG = "masksweep.model_id", "masksweep.model_stamp", "masksweep.model_weights"
MOST_PARAMETER_LETTERS = 6000  # MLflow's limit
WITH_IT = "with the model, or named by it"


class CellModel:
    def __init__(self, store: Store, sweep: SweepMap, state: CellState) -> None:
        self.store, self.state, saved = store, state, sweep.models[state.record.model_key]
        claims = best_first(certificates_of(sweep, state))
        self.config: dict[str, Any] = with_claim(saved["config"], claims[0] if claims else None)
        self._code = CodeSearch(model_files.sweep_folders(store, sweep))
        self.weights: Weights = GivenWeights.of(saved, state.record.names["seed"])
        if state.training:
            self.weights = TrainedWeights(str(store), state.training.id, state.training.weights or "")
        self.stamp = digest_of(
            [json.dumps(self.config), state.training.weights if state.training else repr(self.weights)]
        )
        if isinstance(self.weights, GivenWeights):  # after the stamp, so that a move does not log the model again
            self.weights = self.weights.found_in(str(store))

    @classmethod
    def of(cls, store: Store, sweep: SweepMap, state: CellState) -> "CellModel | None":
        """None for a search's candidate, a model without a head, and a cell that has yet to finish."""
        record = state.record
        if state.status != DONE or not state.manifests or record.candidate or record.model_key not in sweep.models:
            return None
        return cls(store, sweep, state) if sweep.models[record.model_key]["config"]["num_classes"] else None

    def is_logged(self, run: "Run", upload: bool) -> bool:
        where = run.data.tags.get(WHERE_TAG)
        is_reachable = where == WITH_IT or (not upload and where == str(self.store))
        return run.data.tags.get(STAMP_TAG) == self.stamp and is_reachable

    def _weights_to_upload(self) -> bytes | None:
        """Weights from a hub or a seed can be had anywhere, and so are only named."""
        if self.state.training:
            return self.store.read(self.state.training, layout.WEIGHTS)
        if isinstance(self.weights, GivenWeights) and self.weights.origin and self.weights.origin.kind == "path":
            from orchestrator.results.saving import given_weights

            with suppress(InputError):  # the file, or the model's module, is not on this machine
                return given_weights(self.config, self.weights, self._code)
        return None

    def _write(self, folder: Path, run_id: str, model_id: str) -> None:
        from mlflow import pyfunc
        from mlflow.models import Model, ModelSignature
        from mlflow.types import Schema, TensorSpec
        from mlflow.utils.environment import _PythonEnv

        images, labels = TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3)), TensorSpec(np.dtype(np.int64), (-1,))
        model = Model(NAME, run_id, signature=ModelSignature(Schema([images]), Schema([labels])), model_id=model_id)
        pyfunc.add_to_model(model, LOADER, data=model_files.DATA_FOLDER, python_env="python_env.yaml")
        model.save(str(folder / "MLmodel"))
        _PythonEnv.current().to_yaml(str(folder / "python_env.yaml"))
        # masksweep itself is left out: it is not on PyPI, where its name could fetch a stranger's package.
        versions = software()["versions"]
        pins = [f"{name}=={versions[name].partition('+')[0]}\n" for name in ("torch", "torchvision", "timm", "pillow")]
        (folder / "requirements.txt").write_text("".join(pins))
        model_files.write_note(data := folder / model_files.DATA_FOLDER, self.weights)
        for name, content in config_files(self.config).items():
            Files(str(data)).write(name, content)

    def log(self, client: "MlflowClient", run: "Run", upload: bool) -> None:
        """It takes the place of the run's earlier model. The run's tags say so last, so a broken try is made again."""
        from mlflow.entities import LoggedModelOutput, RunTag

        run_id, accuracy = run.info.run_id, self.config["certified_accuracy"]
        delete_model(client, run)
        params = {key: str(value) for key, value in self.config["defence"].items()}
        params |= {
            "cell": self.state.record.label,
            "certified_accuracy": str("not certified" if accuracy is None else accuracy),
        }
        if self.config["certificate"]:
            params["certificate"] = " ".join(self.config["certificate"])[:MOST_PARAMETER_LETTERS]
        logged = client.create_logged_model(run.info.experiment_id, NAME, run_id, params=params)
        client.log_batch(run_id, tags=[RunTag(ID_TAG, logged.model_id), RunTag(STAMP_TAG, "")])
        in_store = logged.artifact_location.startswith(
            f"{(self.store.files.local_folder() / layout.MLFLOW_ARTIFACTS).as_uri()}/"
        )
        with tempfile.TemporaryDirectory() as folder:
            self._write(Path(folder), run_id, logged.model_id)
            weights = self._weights_to_upload() if upload and not in_store else None
            if weights:
                Path(folder, model_files.DATA_FOLDER, layout.WEIGHTS).write_bytes(weights)
            with time_to_upload(len(weights or b"")):
                client.log_model_artifacts(logged.model_id, folder)
        if in_store and isinstance(self.weights, TrainedWeights):
            there = Path(url2pathname(urlsplit(logged.artifact_location).path), model_files.DATA_FOLDER)
            model_files.link_weights(there, self.store, self.weights)
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        where = WITH_IT if upload or in_store else str(self.store)
        client.log_batch(run_id, tags=[RunTag(WHERE_TAG, where), RunTag(STAMP_TAG, self.stamp)])


def delete_model(client: "MlflowClient", run: "Run") -> None:
    """MLflow only hides it, so a version in the registry goes on working."""
    from mlflow.exceptions import MlflowException

    if model_id := run.data.tags.get(ID_TAG):
        try:
            client.delete_logged_model(model_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
