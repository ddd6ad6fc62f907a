"""A plug-in that sleeps instead of computing, so that scheduling over many GPUs can be measured without any."""

import os
import time
from pathlib import Path

import masksweep
from tasks.core.arrays import Arrays
from tasks.evaluations.loaded_model import Chunk
from tasks.models.setup import ModelSetup


@masksweep.register
class Sleep(masksweep.Evaluation):
    """An evaluation that only sleeps, and logs when and in which process each chunk of images ran."""

    kind = "sleep"

    seconds: float
    """The time to sleep per image."""
    log: str
    """A file that gets a line per chunk: process id, the cell's seed and image count, first image, start and end."""

    def passes(self, setup: ModelSetup) -> float:
        return self.seconds

    def run(self, chunk: Chunk, prepared: Arrays) -> masksweep.Outcome:
        start = time.time()
        seconds = self.seconds * len(chunk)
        fields = (os.getpid(), chunk.loaded.seed, len(chunk.loaded.images), chunk.keys[0], start, start + seconds)
        with Path(self.log).open("a") as log:
            print(*fields, file=log)
        time.sleep(seconds)
        return masksweep.Outcome({"prediction": chunk.labels})
