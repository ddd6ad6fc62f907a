"""Running an evaluation on a chunk, and adding the chunks up into rows, metrics and files."""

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
from tasks.evaluations.loaded import EXAMPLES, Chunk
from tasks.evaluations.misses import MISSES_FILE, Miss, misses_bytes, nearest, read_misses


def _chunk_size(images: int) -> int:
    """It depends on the count alone, so that results never depend on the replicas."""
    return min(max(-(-images // 16), EXAMPLES), 128)


def chunk_count(images: int) -> int:
    return -(-images // _chunk_size(images))


def chunks(images: int) -> list[np.ndarray]:
    """The images' indices in runs."""
    size = _chunk_size(images)
    return [np.arange(start, min(start + size, images)) for start in range(0, images, size)]


@dataclass
class Part:
    """One evaluation's result for one chunk."""

    rows: pa.Table | None = None
    readable: int = 0
    examples: Arrays = field(default_factory=dict)
    sums: Arrays = field(default_factory=dict)
    seconds: float = 0.0
    misses: list[Miss] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        arrays: dict[str, ArrayLike] = {"readable": self.readable, "seconds": self.seconds}
        arrays |= {f"examples/{k}": v for k, v in self.examples.items()} | {
            f"sums/{k}": v for k, v in self.sums.items()
        }
        if self.rows is not None:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, self.rows.schema) as stream:
                stream.write_table(self.rows)
            arrays["rows"] = np.frombuffer(sink.getvalue(), np.uint8)
        if self.misses:
            arrays["misses"] = np.frombuffer(misses_bytes(self.misses), np.uint8)
        return npz(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Part":
        arrays = from_npz(data)
        rows = pa.ipc.open_stream(arrays["rows"].tobytes()).read_all() if "rows" in arrays else None
        examples, sums = (
            {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
            for prefix in ("examples/", "sums/")
        )
        misses = read_misses(arrays["misses"].tobytes()) if "misses" in arrays else []
        return cls(rows, int(arrays["readable"]), examples, sums, float(arrays["seconds"]), misses)


def run_chunk(evaluation: Evaluation, chunk: Chunk, prepared: Arrays, with_examples: bool = True) -> Part:
    if not len(chunk):
        return Part()
    start = time.perf_counter()
    outcome = evaluation.run(chunk, prepared)
    images = np.arange(len(chunk)) if outcome.images is None else outcome.images
    if not len(images):
        return Part(readable=len(chunk))
    labels = pa.array(chunk.labels[images], mask=chunk.labels[images] < 0)
    rows = pa.table({"image": [chunk.keys[image] for image in images], "label": labels, **outcome.rows})
    rows, examples = rows.take(np.argsort(images, kind="stable")), outcome.examples if with_examples else {}
    return Part(rows, len(chunk), examples, outcome.sums, time.perf_counter() - start, outcome.misses)


@dataclass(frozen=True)
class Result:
    rows: pa.Table
    scores: pa.Table
    """Each metric's value for each image, which paired tests need."""
    metrics: list[MetricValue]
    files: dict[str, bytes]
    readable: int
    seconds: float


def per_image(evaluation: Evaluation, rows: pa.Table) -> dict[str, pd.Series]:
    """Each metric as a Series by image, with an image's repeats averaged."""
    frame = rows.to_pandas()
    values = {name: column.astype(float) for name, column in evaluation.metrics(frame).items()}
    return {name: column.groupby(frame["image"], sort=False).mean().dropna() for name, column in values.items()}


def tally(evaluation: Evaluation, parts: Iterable[Part], prepared: Arrays) -> Result:
    tables, readable, seconds = [], 0, 0.0
    examples: Arrays = {}
    sums: dict[str, Any] = {}
    misses: list[Miss] = []
    for part in parts:
        tables += [part.rows] if part.rows is not None else []
        examples, misses = examples or part.examples, nearest(misses + part.misses)
        sums = {name: sums.get(name, 0) + part.sums.get(name, 0) for name in sums | part.sums}
        readable, seconds = readable + part.readable, seconds + part.seconds
    if not tables:
        raise InputError("none of the evaluation images could be read. Check the dataset's files.")
    rows = pa.concat_tables(tables, promote_options="default").combine_chunks()
    metrics, scores = [], [pd.DataFrame(index=pd.Index(rows["image"].unique().to_pylist()))]
    declared = type(evaluation).declarations()
    for name, values in per_image(evaluation, rows).items():
        if len(values):
            mean = float(values.mean())
            low, high = wilson_interval(mean, len(values)) if declared.metric(name).hits else (None, None)
            metrics.append(MetricValue(metric=name, value=mean, n=len(values), ci_low=low, ci_high=high))
            scores.append(values.rename(name))
    table = pa.Table.from_pandas(pd.concat(scores, axis=1).rename_axis("image").reset_index(), preserve_index=False)
    files = evaluation.files(prepared | examples | sums) | ({MISSES_FILE: misses_bytes(misses)} if misses else {})
    return Result(rows, table, metrics, files, readable, seconds)
