"""MLflow tags and inputs that say where a cell's results come from: the sweep file, user, datasets and device."""

import json
from typing import TYPE_CHECKING, NamedTuple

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


class _Images(NamedTuple):
    """A set of images that a cell's finished work used."""

    role: str
    """Either "training" or "eval"."""
    dataset: str
    split: str | None
    fingerprint: str


def _images_used(state: CellState) -> list[_Images]:
    record = state.record
    used = [
        _Images("eval", record.dataset_of(step), record.split_of(step), manifest.identity["data"])
        for step, manifest in state.finished_evaluations()
    ]
    if state.training:
        used.insert(0, _Images("training", record.names["dataset"], None, state.training.identity["data"]))
    return list(dict.fromkeys(used))


def provenance_tags(state: CellState) -> dict[str, str]:
    """Return MLflow tags for the data hashes, devices and masksweep versions behind a cell's finished results."""
    own = [images for images in _images_used(state) if images.dataset == state.record.names["dataset"]]
    tags = {f"masksweep.{images.role}_fingerprint": images.fingerprint for images in own}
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

    inputs = []
    for role, name, split, fingerprint in _images_used(state):
        facts = {"fingerprint": fingerprint}
        if split:
            facts["split"] = split
        digest = fingerprint[:DIGEST_LENGTH]
        dataset = Dataset(name, digest, "code", json.dumps({"tags": facts}), profile=json.dumps(facts))
        tags = {"mlflow.data.context": role} | facts
        inputs.append(DatasetInput(dataset, [InputTag(*tag) for tag in tags.items()]))
    return inputs
