"""How busy a replica's device is. The readings go into manifests, so that MLflow's copy can be rebuilt."""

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
    """It has no thread: the work calls `tick` between its batches, and no reading waits for the device."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self.threads, self._process = device, threads, psutil.Process()
        self._times, self._cpu_seconds = [time.time()], time.process_time()
        self._readings: list[dict[str, float]] = []
        self._interval = FIRST_INTERVAL

    def tick(self) -> None:
        if (elapsed := (now := time.time()) - self._times[-1]) < self._interval:
            return
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        host = {
            "cpu_utilization_percentage": 100 * (self._cpu_seconds - before) / elapsed / self.threads,
            "process_memory_usage_megabytes": self._process.memory_info().rss / 1e6,
        }
        self._times.append(now)
        self._readings.append(host | _gpu_readings(self.device))
        if len(self._readings) == MOST_READINGS:
            self._halve()

    def _halve(self) -> None:
        seconds, readings = np.diff(self._times).reshape(-1, 2), self._readings
        self._readings = [
            {key: float(np.average([one[key], two[key]], weights=weights)) for key in one.keys() & two.keys()}
            for one, two, weights in zip(readings[::2], readings[1::2], seconds, strict=True)
        ]
        self._times, self._interval = self._times[::2], 2 * self._interval

    def take(self) -> Usage:
        """The readings since this was last called."""
        self.tick()
        times, readings = self._times, self._readings
        self._times, self._readings, self._interval = times[-1:], [], FIRST_INTERVAL
        keys = [key for key in next(iter(readings), ()) if all(key in reading for reading in readings)]
        return Usage(
            times=[round(moment, 1) for moment in times],
            readings={key: [round(reading[key], 1) for reading in readings] for key in sorted(keys)},
        )
