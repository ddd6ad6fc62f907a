"""Reads and writes the steps (trainings and evaluations) in a store.

A step is done when its manifest exists. The manifest is written last, and holds the checksums of the other files.
"""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NotRequired, TypedDict

import pyarrow as pa

from orchestrator.console.redaction import redact
from orchestrator.store import layout
from orchestrator.store.errors import Damaged, StoreError
from orchestrator.store.files import Files
from orchestrator.store.outages import Patience
from orchestrator.store.parquet import parquet_table
from orchestrator.store.provenance import Provenance
from orchestrator.store.upgrade import upgrade_manifest
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.values import Identity, MetricValue

FORMAT = 1
HASHED_AT_ONCE = 64 << 20  # a larger file is checked by size when a run starts, and by content when it is read
REMOTE_THREADS = 32
LIST_FIRST_ABOVE = 64  # for more steps than this, one listing saves asking for each missing manifest


class StoredFile(TypedDict):
    """The recorded size and checksum of one file of a stored training or evaluation."""

    bytes: int
    sha256: str


class StepResult(TypedDict):
    """The summary numbers that are stored with a finished training or evaluation."""

    seconds: float
    skipped: int
    """The number of images that could not be read."""
    search_passes: NotRequired[float]
    """For a training: the forward passes per image that the mask search took in a masked epoch."""
    passes: NotRequired[float]
    """For a training: all its forward passes, with a backward pass counted as two. Older ones lack this."""
    metrics: NotRequired[list[MetricValue]]
    """For an evaluation: its metrics."""
    probe: NotRequired[list[float]]
    """For a certification of a user's own model: its logits on a fixed image, to recognise the model by."""


@dataclass(frozen=True)
class Manifest:
    """The record that marks a training or an evaluation as finished: its settings, files, results and provenance."""

    id: str
    identity: Identity
    """The settings and inputs whose digest is the id."""
    files: dict[str, StoredFile]
    weights: str | None
    """The SHA-256 of the trained weights that the step made or used."""
    result: StepResult
    provenance: Provenance

    @property
    def metrics(self) -> dict[str, MetricValue]:
        """An evaluation's metrics by name, in their stored order. A training has none."""
        return {measured["metric"]: measured for measured in self.result.get("metrics", ())}


class Store:
    """The trainings, evaluations and sweeps that are stored at one path or URI.

    Args:
        location: A path, or a URI such as s3://bucket/prefix.
        patience: How long to wait when the store fails. The default suits a command that only reads.
        must_exist: Whether a run has created the store, so that a missing folder means an outage and not a new store.
    """

    def __init__(self, location: str, patience: Patience | None = None, must_exist: bool = False) -> None:
        self.files = Files(location, patience, is_store=must_exist)
        marker = self.files.read(layout.MARKER)
        try:
            version = json.loads(marker or b"{}").get("format")
        except (ValueError, AttributeError):
            version = None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"the store {self} has format {version}, and this masksweep reads {FORMAT}. Upgrade it.")
        self.exists = version is not None
        self.files.is_store |= self.exists

    def __str__(self) -> str:
        return str(self.files)

    def create(self) -> None:
        """Write the marker file that makes the location a store, unless it is one already."""
        if not self.exists:
            self.files.write(layout.MARKER, json.dumps({"format": FORMAT}).encode())
            self.exists = self.files.is_store = True

    def sweep_names(self) -> list[str]:
        """Return the sorted names of the sweeps that have been run in this store."""
        return sorted(name for name in self.files.names(layout.SWEEPS) if self.files.is_file(layout.sweep_map(name)))

    def manifest(self, step: str) -> Manifest | None:
        """Return the record of a training or an evaluation, or None if it is unfinished or fails its own checksum."""
        data = self.files.read(layout.step_file(step))
        try:
            saved = json.loads(data or b"null")
            checksum = saved.pop("checksum")
            if checksum != digest_of(saved) or saved["id"] != step:
                return None
            upgrade_manifest(saved)
            return Manifest(**saved)
        except (ValueError, AttributeError, KeyError, TypeError):
            return None

    def manifests(self, steps: set[str]) -> dict[str, Manifest]:
        """Return the records of those of the given trainings and evaluations that are finished, by id."""
        if len(steps) > LIST_FIRST_ABOVE:
            steps = steps.intersection(self.files.names(layout.STEPS))
        if self.files.local:
            found = [self.manifest(step) for step in steps]
        else:
            with ThreadPoolExecutor(REMOTE_THREADS) as pool:
                found = list(pool.map(self.manifest, steps))
        return {manifest.id: manifest for manifest in found if manifest}

    def commit(
        self,
        identity: Identity,
        files: dict[str, bytes],
        result: StepResult,
        provenance: Provenance,
        weights: str | None = None,
    ) -> Manifest:
        """Store the files of a finished training or evaluation, then the manifest that lists them. Return the manifest.

        If another process has already stored the same work, that is kept and its manifest is returned instead.
        `weights` is the digest of the trained weights that an evaluation used.
        """
        step = digest_of(identity)
        listed: dict[str, StoredFile] = {
            name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
        }
        trains = layout.WEIGHTS in files
        if trains:
            weights = listed[layout.WEIGHTS]["sha256"]
        made = Manifest(step, identity, listed, weights, result, provenance)
        saved = json.loads(json.dumps(vars(made)))
        signed = json.dumps(saved | {"checksum": digest_of(saved)}, indent=1).encode()
        standing = partial(self._standing, made, trains)
        for name, data in (files | {layout.MANIFEST: signed}).items():
            if not self.files.write(layout.step_file(step, name), data, unless=standing):
                made = standing() or made
                break
        with suppress(StoreError):  # the step is done, and nothing reads what a finished step has left behind
            self.files.delete(layout.work_folder(step))
            self.files.delete(layout.failure_folder(step))
        return made

    def _standing(self, made: Manifest, trains: bool) -> Manifest | None:
        """Check whether a stored result should be kept in preference to the new one whose manifest is `made`.

        Returns the stored manifest if so, or None if the new result may be written. A stored result is kept unless it
        is an evaluation of outdated weights and the new one evaluated the weights that the store now holds.
        """
        stored = self.manifest(made.id)
        if stored is None or trains or stored.weights == made.weights:
            return stored
        training = self.manifest(made.identity["model"]["training"])
        return None if training and training.weights == made.weights else stored

    def read(self, manifest: Manifest, name: str) -> bytes:
        """Return the content of a file of a stored training or evaluation, after verifying its checksum.

        Raises:
            Damaged: The file is missing or altered. Its work no longer counts as done, so the next run redoes it.
        """
        data = self.files.read(layout.step_file(manifest.id, name))
        if data is None or hashlib.sha256(data).hexdigest() != manifest.files[name]["sha256"]:
            if self.manifest(manifest.id) == manifest:
                self.files.delete(layout.step_file(manifest.id))
            raise Damaged(
                f"{self}/{layout.step_file(manifest.id, name)} is damaged or missing. masksweep run redoes its step."
            )
        return data

    def table(self, manifest: Manifest, name: str) -> pa.Table:
        """Read a Parquet file of a stored training or evaluation as a table, after verifying its checksum."""
        return parquet_table(self.read(manifest, name))

    def verify(self, steps: Iterable[str]) -> list[str]:
        """Check these trainings' and evaluations' files, mark damaged ones as not done, and describe each problem."""
        present = set(steps).intersection(self.files.names(layout.STEPS))
        with ThreadPoolExecutor(1 if self.files.local else REMOTE_THREADS) as pool:
            return [problem for problem in pool.map(self._verify_step, present) if problem]

    def _verify_step(self, step: str) -> str | None:
        sizes = {entry.base_name: entry.size for entry in self.files.entries(layout.step_folder(step))}
        manifest = self.manifest(step)
        if manifest is None:
            if layout.MANIFEST in sizes:
                return f"{self}/{layout.step_file(step)} is damaged. Its step is redone."
            return None
        try:
            for name, file in manifest.files.items():
                if file["bytes"] <= HASHED_AT_ONCE or sizes.get(name) != file["bytes"]:
                    self.read(manifest, name)
        except Damaged as error:
            return str(error)
        return None

    def forget(self, step: str) -> None:
        """Delete all that the store holds of a training or an evaluation, starting with the mark that it is done."""
        for name in (
            layout.step_file(step),
            layout.step_folder(step),
            layout.work_folder(step),
            layout.failure_folder(step),
        ):
            self.files.delete(name)

    def fail(self, step: str, cause: str, files: dict[str, bytes]) -> None:
        """Record that a training or an evaluation has failed, with the cause and any evidence such as a traceback."""
        for name, data in files.items():
            self.files.write(layout.failure_file(step, name), data)
        where = f" (see {self}/{layout.failure_folder(step)})" if files else ""
        self.files.write(layout.failure_file(step), f"{redact(cause)}{where}".encode(errors="replace"))

    def failure(self, step: str) -> str | None:
        """Return the recorded cause of a training's or an evaluation's failure, or None if it has not failed."""
        cause = self.files.read(layout.failure_file(step))
        return None if cause is None else cause.decode(errors="replace")
