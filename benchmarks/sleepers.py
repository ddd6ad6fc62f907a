"""A plug-in that sleeps in place of computing, so that scheduling can be measured on devices that are not there."""

import os
import time
from pathlib import Path

import masksweep
from tasks.core.arrays import Arrays
from tasks.evaluations.loaded import Chunk
from tasks.models.setup import ModelSetup


@masksweep.register
class Sleep(masksweep.Evaluation):
    kind = "sleep"

    seconds: float
    """For each image."""
    log: str
    """Gets a line for each chunk: its process, its cell's seed and image count, its first image, its start and end."""

    def passes(self, subject: ModelSetup) -> float:
        return self.seconds

    def run(self, chunk: Chunk, prepared: Arrays) -> masksweep.Outcome:
        now, seconds = time.time(), self.seconds * len(chunk)
        with Path(self.log).open("a") as log:
            print(os.getpid(), chunk.loaded.seed, len(chunk.loaded.images), chunk.keys[0], now, now + seconds, file=log)
        time.sleep(seconds)
        return masksweep.Outcome({"prediction": chunk.labels})
