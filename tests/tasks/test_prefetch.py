"""Workers decode images and draw occlusions ahead of the model, without changing any result."""

import hashlib
import os
import signal
import sys
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.plan.loaded_cells import load_untrained
from tasks.core.errors import InputError
from tasks.data import loader
from tasks.data.dataset import Dataset
from tasks.data.prefetch import Workers, prefetch
from tasks.data.preprocess import Preprocess
from tasks.data.source import ArraySource, CorruptImage
from tasks.evaluations import draws
from tasks.evaluations.draws import TileDraw, draw_ahead, draws_to_make_ahead
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.occlusion import PatchDrop, PixelDrop
from tests.helpers import command, plan_of, run_here, training_of, wait_until, write_folders, write_sweep
from tests.processes import Launched
from tests.standin import StandIn
from tests.tasks.test_training import StopsEvery

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="decoding processes are for Linux")
PROCESSES = Workers(3, processes=True)


def write_indices(indices, pixels):
    pixels[:] = indices[:, None]
    return os.getpid()


@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(0, 255), max_size=7), max_size=12), st.integers(0, 4), st.booleans())
def test_batches_come_whole_in_order_and_only_so_far_ahead(batches, ahead, processes):
    taken = []
    source = (taken.append(batch) or np.array(batch, int) for batch in batches)
    stream = prefetch(write_indices, source, (7, 2), Workers(3, processes), ahead)
    for number, (batch, (indices, pixels, pids)) in enumerate(zip(batches, stream, strict=True)):
        assert indices.tolist() == pixels[:, 1].tolist() == batch
        assert (os.getpid() in pids) != processes
        assert len(taken) == min(number + 1 + ahead, len(batches))


def test_a_gpu_is_fed_by_processes():
    cuda, cpu = torch.device("cuda"), torch.device("cpu")
    assert [Workers.for_device(*seat) for seat in ((cuda, 8), (cuda, 1), (cpu, 2))] == [
        Workers(8, True),
        Workers(1, True),
        Workers(1, False),
    ]


def test_arrays_are_loaded_before_the_fork_and_a_plug_ins_own_source_stays_on_threads():
    class Archive(ArraySource):
        pass

    loads, index = [], pa.table({"image": [str(row) for row in range(300)], "label": np.zeros(300, int)})
    splits = {"test": lambda: loads.append(1) or (np.zeros((300, 4, 4), np.uint8), np.zeros(300, int))}
    ours, theirs = (
        loader.Images(Dataset(), cls("ab", splits), "test", index, Preprocess(), (4, 4), workers=PROCESSES)
        for cls in (ArraySource, Archive)
    )
    assert loads
    assert (ours.workers, theirs.workers) == (PROCESSES, Workers(3, processes=False))


def test_a_training_is_the_same_with_processes_and_across_resumes(here):
    (whole := training_of("recall")).run()
    supervisor, finished = StopsEvery(2), False
    while not finished:
        resumed = training_of("recall")
        resumed.images.workers = PROCESSES
        finished = resumed.run(supervisor)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_corrupt_image_is_named_or_skipped_as_on_a_thread(here):
    (write_folders("d", each=3) / "val/cat/1.png").write_bytes(b"")

    def decoded(on_corrupt):
        cell = plan_of(datasets=[{"name": "d", "path": "d", "on_corrupt": "skip"}], strategies=None).cells[0]
        images = load_untrained(cell, torch.device("cpu")).images
        images.dataset, images.workers = images.dataset.model_copy(update={"on_corrupt": on_corrupt}), PROCESSES
        draw = partial(draw_ahead, 0, [cells := TileDraw((5, 5), 0.5, 0)])
        (ours,), plain = images.stream([np.arange(6)], 6, draw=draw), images.decode(np.arange(6))
        assert ours.keys == plain.keys
        assert torch.equal(ours.pixels, plain.pixels)
        assert np.array_equal(ours.drawn[cells], cells.packed(0, plain.keys))
        return ours

    assert decoded("skip").indices.tolist() == [0, 2, 3, 4, 5]
    with pytest.raises(CorruptImage, match="^cannot read .*1.png"):
        decoded("error")


def test_a_decoder_that_is_killed_is_reported():
    with pytest.raises(InputError, match="decodes images was killed"):
        list(prefetch(lambda *_: os.kill(os.getpid(), signal.SIGKILL), [np.arange(3)], (3, 1), PROCESSES, 1))


def test_decoders_end_with_a_replica_that_is_killed():
    script = (
        "import numpy as np, time; from tasks.data.prefetch import *\n"
        "for _ in prefetch(lambda *_: 0, [np.arange(2)] * 9, (2, 1), Workers(2, True), 1):\n"
        "    print('decoding', flush=True), time.sleep(100)"
    )
    with Launched(sys.executable, "-c", script) as replica:
        replica.until(lambda: "decoding" in replica.text)
        assert len(psutil.Process(replica.process.pid).children()) == 2
        replica.process.kill()
        wait_until(lambda: not replica.survivors(), 10)


def test_a_replica_draws_no_occlusion_itself(here, monkeypatch):
    evaluations = [
        {"kind": "pixel_drop", "drop": [0.2, 0.6]},
        {"kind": "attention", "under": "patch_drop", "drop": 0.5},
    ]
    expected = run_here(write_folders("cpu"), strategies=None, evaluations=evaluations)
    drawn_here, real = [], draws.random_tiles
    monkeypatch.setattr(draws, "random_tiles", lambda *args: drawn_here.append(1) or real(*args))
    monkeypatch.setattr(loader, "MIN_IMAGES_FOR_PROCESSES", 0)
    with StandIn() as card:
        ours = run_here(device=card.device, strategies=None, evaluations=evaluations)
    assert not drawn_here
    assert list(ours.image_rows("pixel_drop")) == list(expected.image_rows("pixel_drop"))


@pytest.mark.parametrize(
    ("evaluation", "digest"),
    [(PixelDrop(drop=0.3), "9e5f739273dd"), (PatchDrop(drop=0.5, grid="5x7", offset=3), "ec22da242d69")],
)
def test_the_draws_are_those_of_stored_results(here, evaluation, digest):
    loaded = load_untrained(plan_of().cells[0], torch.device("cpu"))
    chunk = Chunk(loaded, loaded.images.decode(np.arange(6)))
    chunk.images = torch.full_like(chunk.images, 9)
    assert hashlib.sha256((evaluation.occlude(chunk, 1)[0] == 9).numpy().tobytes()).hexdigest()[:12] == digest


def test_what_is_drawn_ahead_is_bounded():
    endless = PixelDrop(drop=0.5, repeats=2**31 - 1)
    assert len(draws_to_make_ahead([endless.cell_draws_ahead((224, 224))])) == 83


def test_measuring_sees_slow_decoding(here):
    (here / "slow.py").write_text(
        "import time, numpy as np, masksweep\n"
        "class Source(masksweep.ArraySource):\n"
        "    def read(self, *args): return time.sleep(0.005) or super().read(*args)\n"
        "@masksweep.register\n"
        "class Slow(masksweep.Dataset):\n"
        "    kind = 'slow'\n"
        "    def source(self, download):\n"
        "        return Source('ab', {'test': lambda: (np.zeros((20000, 4, 4), np.uint8), np.arange(20000) % 2)})\n"
    )
    sweep = {"plugins": ["slow.py"], "datasets": ["slow"], "strategies": None, "resources": {"cpus_per_replica": 1}}
    text = command("plan", write_sweep(**sweep, evaluations=[{"kind": "shuffle", "grid": 2}]), "--measure").text
    assert float(text.split(" hours)")[0].rpartition("(")[2]) * 3600 >= 20000 * 0.005
    assert "includes decoding" in text
