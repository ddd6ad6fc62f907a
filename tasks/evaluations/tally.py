"""Splits an evaluation's images into chunks, runs it on each, and adds the chunks up into rows, metrics and files."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from tasks.core.arrays import Arrays, from_npz, npz
from tasks.core.errors import InputError
from tasks.core.statistics import wilson_interval
from tasks.core.values import MetricValue
from tasks.evaluations.base import Evaluation
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.evaluations.misses import MISSES_FILE, Miss, encode_misses, nearest, read_misses


def _chunk_size(images: int) -> int:
    """Return how many images to evaluate and save at a time, given how many there are in all.

    It depends on that count alone, so results never depend on the hardware.
    """
    return min(max(math.ceil(images / 16), EXAMPLES), 128)


def chunk_count(images: int) -> int:
    """Return how many chunks (batches that are computed and saved together) an evaluation of this many images has."""
    return math.ceil(images / _chunk_size(images))


def chunks(images: int) -> list[np.ndarray]:
    """Split this many evaluation images into batches that are computed and saved together, and return their indices."""
    size = _chunk_size(images)
    return [np.arange(start, min(start + size, images)) for start in range(0, images, size)]


def _under_prefix(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@dataclass
class Part:
    """One evaluation's result for one batch of images, in a form that can be stored until all the batches are done."""

    rows: pa.Table | None = None
    readable: int = 0
    """The number of the chunk's images that could be decoded."""
    examples: Arrays = field(default_factory=dict)
    sums: Arrays = field(default_factory=dict)
    seconds: float = 0.0
    misses: list[Miss] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        """Encode this result for one batch of images as the contents of an .npz file."""
        arrays: dict[str, ArrayLike] = {"readable": self.readable, "seconds": self.seconds}
        arrays |= {f"examples/{name}": array for name, array in self.examples.items()}
        arrays |= {f"sums/{name}": array for name, array in self.sums.items()}
        if self.rows is not None:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, self.rows.schema) as stream:
                stream.write_table(self.rows)
            arrays["rows"] = np.frombuffer(sink.getvalue(), np.uint8)
        if self.misses:
            arrays["misses"] = np.frombuffer(encode_misses(self.misses), np.uint8)
        return npz(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Part":
        """Decode an evaluation's result for one batch of images, which `to_bytes` encoded."""
        arrays = from_npz(data)
        return cls(
            rows=pa.ipc.open_stream(arrays["rows"].tobytes()).read_all() if "rows" in arrays else None,
            readable=int(arrays["readable"]),
            examples=_under_prefix(arrays, "examples/"),
            sums=_under_prefix(arrays, "sums/"),
            seconds=float(arrays["seconds"]),
            misses=read_misses(arrays["misses"].tobytes()) if "misses" in arrays else [],
        )


def run_chunk(evaluation: Evaluation, chunk: Chunk, prepared: Arrays, with_examples: bool = True) -> Part:
    """Run an evaluation on one batch of images, and add each image's name and label to its result rows."""
    if not len(chunk):
        return Part()
    start = time.perf_counter()
    outcome = evaluation.run(chunk, prepared)
    images = np.arange(len(chunk)) if outcome.images is None else outcome.images
    if not len(images):
        return Part(readable=len(chunk))
    labels = pa.array(chunk.labels[images], mask=chunk.labels[images] < 0)
    rows = pa.table({"image": [chunk.keys[image] for image in images], "label": labels, **outcome.rows})
    rows = rows.take(np.argsort(images, kind="stable"))
    examples = outcome.examples if with_examples else {}
    return Part(rows, len(chunk), examples, outcome.sums, time.perf_counter() - start, outcome.misses)


@dataclass(frozen=True)
class EvaluationResult:
    """One evaluation's complete result over all its images, ready to be stored."""

    rows: pa.Table
    scores: pa.Table
    """Each metric's value for each image, which paired significance tests need."""
    metrics: list[MetricValue]
    files: dict[str, bytes]
    readable: int
    """The number of images that could be decoded."""
    seconds: float


def _metrics_per_image(evaluation: Evaluation, rows: pa.Table) -> dict[str, pd.Series]:
    """Return each metric as a series indexed by image, with an image's repeats averaged."""
    frame = rows.to_pandas()
    values = {name: column.astype(float) for name, column in evaluation.metrics(frame).items()}
    return {name: column.groupby(frame["image"], sort=False).mean().dropna() for name, column in values.items()}


def _summarise(evaluation: Evaluation, rows: pa.Table) -> tuple[list[MetricValue], pa.Table]:
    """Return each metric's mean with any confidence interval, and a table of the metrics' values for each image."""
    declared = type(evaluation).declarations()
    metrics = []
    scores = [pd.DataFrame(index=pd.Index(rows["image"].unique().to_pylist()))]
    for name, values in _metrics_per_image(evaluation, rows).items():
        if len(values):
            mean = float(values.mean())
            low, high = wilson_interval(mean, len(values)) if declared.metric(name).hits else (None, None)
            metrics.append(MetricValue(metric=name, value=mean, n=len(values), ci_low=low, ci_high=high))
            scores.append(values.rename(name))
    frame = pd.concat(scores, axis=1).rename_axis("image").reset_index()
    return metrics, pa.Table.from_pandas(frame, preserve_index=False)


def tally(evaluation: Evaluation, parts: Iterable[Part], prepared: Arrays) -> EvaluationResult:
    """Combine an evaluation's results for each batch of images, given in order, and compute its metrics and files."""
    tables = []
    examples: Arrays = {}
    sums: dict[str, Any] = {}
    misses: list[Miss] = []
    readable = 0
    seconds = 0.0
    for part in parts:
        if part.rows is not None:
            tables.append(part.rows)
        examples = examples or part.examples
        misses = nearest(misses + part.misses)
        sums = {name: sums.get(name, 0) + part.sums.get(name, 0) for name in sums | part.sums}
        readable += part.readable
        seconds += part.seconds
    if not tables:
        raise InputError("none of the evaluation images could be read. Check the dataset's files.")
    rows = pa.concat_tables(tables, promote_options="default").combine_chunks()
    metrics, scores = _summarise(evaluation, rows)
    files = dict(evaluation.files(prepared | examples | sums))
    if misses:
        files[MISSES_FILE] = encode_misses(misses)
    return EvaluationResult(rows, scores, metrics, files, readable, seconds)
