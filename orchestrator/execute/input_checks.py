"""The checks of what feeds a device: decoding, and the store."""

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
from orchestrator.store.reach import what_is_unseen
from tasks.checks.findings import CheckFailed, CheckWarning
from tasks.data.dataset import Dataset
from tasks.data.folders import FolderSource
from tasks.data.loader import LEAST_FOR_PROCESSES, Images, seconds_an_image
from tasks.data.prefetch import Workers
from tasks.data.preprocess import Preprocess

LEAST_IMAGES_A_SECOND = 500  # for a GPU; an estimate of what an occlusion study or a plain training asks of it
PROBE_BYTES, LEAST_BYTES_A_SECOND = 16 << 20, 5e6  # slower, and a ViT-B checkpoint takes half the time between two


def _photograph(seed: int) -> bytes:
    """A JPEG of ImageNet's usual size and weight: 500x375 px, about 100 kB."""
    coarse = np.random.default_rng(seed).integers(256, size=(150, 200, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((500, 375)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def check_decoding(device: torch.device, cpus: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "class").mkdir()
        for number in range(8):
            Path(folder, "class", f"{number}.jpg").write_bytes(_photograph(number))
        source = FolderSource(Path(folder))
        split = source.splits()[0]
        keys = np.resize(source.index(split).keys, LEAST_FOR_PROCESSES)
        index, workers = pa.table({"image": keys, "label": np.zeros(len(keys), int)}), Workers.for_device(device, cpus)
        images = Images(Dataset(), source, split, index, Preprocess(), (224, 224), workers=workers)
        batches = np.arange(24).reshape(4, 6)
        for indices, decoded in zip(batches, images.stream(batches, 6, ahead=2), strict=True):
            if not torch.equal(decoded.pixels, images.decode(indices).pixels):
                raise CheckFailed(f"images that were decoded on {workers} differ from those decoded one by one")
        rate = 1 / seconds_an_image(images)
    detail = f"{rate:,.0f} JPEGs of 500x375 px a second on {workers}"
    if device.type == "cuda" and rate < LEAST_IMAGES_A_SECOND:
        raise CheckWarning(f"{detail}, so steps without a search may wait for images. Give each GPU more CPUs.")
    return detail


def check_store(location: str, proof: str) -> str:
    """`proof` is a file that the launcher has just written to the store."""
    if problem := what_is_unseen(location, proof, []):
        raise CheckFailed(f"this node {problem}")
    files, name, data = Files(location), layout.new_probe(), os.urandom(PROBE_BYTES)
    start = time.perf_counter()
    files.write(name, data)
    rate = PROBE_BYTES / (time.perf_counter() - start)
    try:
        if files.read(name) != data:
            raise CheckFailed(f"{files} does not give back what was written to it")
    finally:
        files.delete(name)
    detail = f"{files} takes {rate / 1e6:,.0f} MB a second"
    if rate < LEAST_BYTES_A_SECOND:
        raise CheckWarning(f"{detail}, so checkpoints of large models will lag. Choose a nearer --store.")
    return detail
