"""Measures a replica's CPU, GPU and memory use. The readings go into manifests, from which MLflow gets them."""

import time
from contextlib import suppress

import numpy as np
import psutil
import torch

from orchestrator.store.provenance import Usage

FIRST_INTERVAL = 1.0  # seconds
MOST_READINGS = 40  # of one step. Past that, neighbours are averaged and the interval doubles


def _gpu_readings(device: torch.device) -> dict[str, float]:
    if device.type == "mps":
        return {"gpu_0_memory_usage_megabytes": torch.mps.driver_allocated_memory() / 1e6}
    if device.type != "cuda":
        return {}
    readings = {"gpu_0_memory_usage_megabytes": torch.cuda.memory_reserved(device) / 1e6}
    with suppress(Exception):  # NVML has errors of its own, and knows no figure for a MIG slice or under WSL
        readings["gpu_0_utilization_percentage"] = torch.cuda.utilization(device)
    return readings


class UsageMeter:
    """Samples a replica's CPU, GPU and memory use while it works on a training or an evaluation.

    The meter has no thread of its own. The work calls `tick` between batches, and no reading waits for the device.
    """

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads
        self._process = psutil.Process()
        self._times = [time.time()]
        self._cpu_seconds = time.process_time()
        self._readings: list[dict[str, float]] = []
        self._interval = FIRST_INTERVAL

    def tick(self) -> None:
        """Take a reading, if enough time has passed since the last one."""
        now = time.time()
        elapsed = now - self._times[-1]
        if elapsed < self._interval:
            return
        before = self._cpu_seconds
        self._cpu_seconds = time.process_time()
        host = {
            "cpu_utilization_percentage": 100 * (self._cpu_seconds - before) / elapsed / self.threads,
            "process_memory_usage_megabytes": self._process.memory_info().rss / 1e6,
        }
        self._times.append(now)
        self._readings.append(host | _gpu_readings(self.device))
        if len(self._readings) == MOST_READINGS:
            self._halve()

    def _halve(self) -> None:
        """Average each pair of neighbouring readings into one, and take readings half as often from now on."""
        seconds = np.diff(self._times).reshape(-1, 2)
        readings = self._readings
        self._readings = [
            {key: float(np.average([first[key], second[key]], weights=weights)) for key in first.keys() & second}
            for first, second, weights in zip(readings[::2], readings[1::2], seconds, strict=True)
        ]
        self._times = self._times[::2]
        self._interval *= 2

    def take(self) -> Usage:
        """Return the readings that have been taken since the last call, and start afresh."""
        self.tick()
        times = self._times
        readings = self._readings
        self._times = times[-1:]
        self._readings = []
        self._interval = FIRST_INTERVAL
        keys = [key for key in next(iter(readings), ()) if all(key in reading for reading in readings)]
        return Usage(
            times=[round(moment, 1) for moment in times],
            readings={key: [round(reading[key], 1) for reading in readings] for key in sorted(keys)},
        )
