"""The checks by which `masksweep doctor` finds whether image decoding and the store can keep up with a device."""

import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.reachability import describe_unreachable
from tasks.checks.findings import CheckFailed, CheckWarning
from tasks.data.dataset import Dataset
from tasks.data.folders import FolderSource
from tasks.data.loader import MIN_IMAGES_FOR_PROCESSES, Images, decoding_seconds_per_image
from tasks.data.prefetch import Workers
from tasks.data.preprocess import Preprocess

LEAST_IMAGES_PER_SECOND = 500  # an estimate of what a GPU needs in an occlusion or a plain training
PROBE_BYTES = 16 << 20
LEAST_BYTES_PER_SECOND = 5e6  # any slower, and writing a ViT-B checkpoint takes half the time between two


def _photograph(seed: int) -> bytes:
    """Make a random JPEG of ImageNet's usual size and weight: 500x375 px, about 100 kB."""
    coarse = np.random.default_rng(seed).integers(256, size=(150, 200, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(coarse).resize((500, 375)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def check_decoding(device: torch.device, cpus: int) -> str:
    """Check that decoding in parallel gives the same pixels as decoding one by one, and return its speed in words."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "class").mkdir()
        for number in range(8):
            Path(folder, "class", f"{number}.jpg").write_bytes(_photograph(number))
        source = FolderSource(Path(folder))
        split = source.splits()[0]
        keys = np.resize(source.index(split).keys, MIN_IMAGES_FOR_PROCESSES)
        index = pa.table({"image": keys, "label": np.zeros(len(keys), int)})
        workers = Workers.for_device(device, cpus)
        images = Images(Dataset(), source, split, index, Preprocess(), (224, 224), workers=workers)
        batches = np.arange(24).reshape(4, 6)
        for indices, decoded in zip(batches, images.stream(batches, 6, ahead=2), strict=True):
            if not torch.equal(decoded.pixels, images.decode(indices).pixels):
                raise CheckFailed(f"images that were decoded on {workers} differ from those decoded one by one")
        rate = 1 / decoding_seconds_per_image(images)
    detail = f"{rate:,.0f} JPEGs of 500x375 px per second on {workers}"
    if device.type == "cuda" and rate < LEAST_IMAGES_PER_SECOND:
        raise CheckWarning(f"{detail}, so steps without a mask search may wait for images. Give each GPU more CPUs.")
    return detail


def check_store(location: str, probe: str) -> str:
    """Check that this node can write to the store and see the test file `probe` there, and return its write speed."""
    problem = describe_unreachable(location, probe, [])
    if problem:
        raise CheckFailed(f"this node {problem}")
    files = Files(location)
    name = layout.new_probe()
    data = os.urandom(PROBE_BYTES)
    start = time.perf_counter()
    files.write(name, data)
    rate = PROBE_BYTES / (time.perf_counter() - start)
    try:
        if files.read(name) != data:
            raise CheckFailed(f"{files} does not give back what was written to it")
    finally:
        files.delete(name)
    detail = f"{files} takes {rate / 1e6:,.0f} MB per second"
    if rate < LEAST_BYTES_PER_SECOND:
        raise CheckWarning(f"{detail}, so checkpoints of large models will lag. Choose a nearer --store.")
    return detail
