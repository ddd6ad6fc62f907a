"""MLflow tags and inputs that say where a cell's results come from: the sweep file, user, datasets and device."""

import json
from typing import TYPE_CHECKING

from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import SweepMap

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

DIGEST_LENGTH = 32  # a whole SHA-256 is too long for MLflow


def source_tags(sweep: SweepMap) -> dict[str, str]:
    """Return MLflow's standard tags for the sweep file and the user who ran it."""
    tags = {"mlflow.source.type": "LOCAL", "mlflow.source.name": sweep.source.origin}
    if sweep.source.user:
        tags["mlflow.user"] = sweep.source.user
    return tags


def _fingerprints(state: CellState) -> dict[str, str]:
    """Return hashes of the image sets that a cell's finished work used, under "training" and "eval"."""
    return {
        "training" if step == state.record.training else "eval": manifest.identity["data"]
        for step, manifest in state.manifests.items()
    }


def provenance_tags(state: CellState) -> dict[str, str]:
    """Return MLflow tags for the data hashes, devices and masksweep versions behind a cell's finished results."""
    tags = {f"masksweep.{role}_fingerprint": fingerprint for role, fingerprint in _fingerprints(state).items()}
    provenances = [manifest.provenance for manifest in state.manifests.values()]
    if provenances:
        devices = {provenance["device"] for provenance in provenances}
        releases = {provenance["commit"] or provenance["versions"]["masksweep"] for provenance in provenances}
        tags["masksweep.device"] = ", ".join(sorted(devices))
        tags["masksweep.version"] = ", ".join(sorted(releases))
    return tags


def datasets(state: CellState) -> list["DatasetInput"]:
    """Describe the training and evaluation images behind a cell's finished results as MLflow dataset inputs."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    name = state.record.names["dataset"]
    split = state.record.facts.get("split")
    inputs = []
    for role, fingerprint in _fingerprints(state).items():
        facts = {"fingerprint": fingerprint}
        if role == "eval" and split:
            facts["split"] = split
        digest = fingerprint[:DIGEST_LENGTH]
        dataset = Dataset(name, digest, "code", json.dumps({"tags": facts}), profile=json.dumps(facts))
        tags = {"mlflow.data.context": role} | facts
        inputs.append(DatasetInput(dataset, [InputTag(*tag) for tag in tags.items()]))
    return inputs
