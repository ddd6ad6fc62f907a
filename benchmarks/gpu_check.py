"""`make gpu-check`: runs the device checks and the benchmarks on a GPU host, which needs only torch and timm."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.queues import Queue
from queue import Empty

import torch
import torch.distributed as dist

from benchmarks.model import HEADER, VIT, Case, Options
from tasks.checks.findings import CheckFailed, Finding, finding_of
from tasks.checks.suite import device_checks, team_check
from tasks.core.devices import UnusableGpu, device_name, take_gpu
from tasks.core.memory import free_unused_memory
from tasks.training.team import Team

LAST_START_SECONDS = 360  # nothing starts later than this, so that the run ends within eight minutes
TEAM_SECONDS = 90


def _member(rank: int, meeting: str, cards: int, answers: "Queue[Finding]") -> None:
    """Run one of the two processes of the data-parallel training check, and put its outcome on the queue."""

    def check() -> str:
        device = take_gpu(rank % cards) if cards else torch.device("cpu")
        finding = team_check(device, Team.form(dist.FileStore(meeting, 2), rank, 2, device, own_gpus=cards > 1)).run()
        if finding.status != "ok":
            raise CheckFailed(finding.detail)
        return finding.detail

    answers.put(finding_of("collective", check, "Run it again with NCCL_DEBUG=INFO."))


def check_two_replicas(cards: int) -> Finding:
    """Check data-parallel training in two processes: over NCCL with two GPUs or more, or through the host with one."""
    spawn = multiprocessing.get_context("spawn")
    answers = spawn.Queue()
    with tempfile.TemporaryDirectory() as folder:
        members = [spawn.Process(target=_member, args=(rank, f"{folder}/meeting", cards, answers)) for rank in (0, 1)]
        for member in members:
            member.start()
        try:
            first = answers.get(timeout=TEAM_SECONDS)
            return answers.get(timeout=TEAM_SECONDS) if first.status == "ok" else first
        except Empty:
            return Finding("collective", "FAILED", f"no answer in {TEAM_SECONDS} s. Try NCCL_DEBUG=INFO.")
        finally:
            for member in members:
                member.kill()
                member.join()


def races(name: str, device: torch.device, options: Options) -> dict[str, Callable[[], None]]:
    """Return the benchmarks to run for one model, by title. The model is loaded when the first of them runs.

    A transformer is certified in mixed precision. A CNN is certified in float32, where it can reuse activations.
    """

    @cache
    def case() -> Case:
        loaded = Case(name, options, device)
        loaded.baseline()  # warms up
        return loaded

    side, every = (3, 4) if "vit" in name else (6, 32)
    return {
        "certification": lambda: case().certification(side, every, mixed="vit" in name),
        "search": lambda: case().greedy_search(mixed=True),
        "training step": lambda: case().training_step(mixed=True),
    }


def run(device: torch.device, models: list[str], options: Options) -> int:
    """Run the device checks, and as many benchmarks as time allows. Return the exit code: 1 if any failed."""
    start = time.monotonic()
    failures = 0
    left_out = []
    print(f"{device_name(device)}, torch {torch.__version__}\n")
    checks = [check.run for check in device_checks(device)] + [partial(check_two_replicas, torch.cuda.device_count())]
    for check in checks:
        finding = check()
        print(finding, flush=True)
        if finding.status == "FAILED":
            failures += 1
    print(f"\n{options.describe()}\n\n{HEADER}")
    for name in models:
        for title, race in races(name, device, options).items():
            if time.monotonic() - start > LAST_START_SECONDS:
                left_out.append(f"{name} {title}")
                continue
            finding = finding_of(f"{name} {title}", race, "--random-weights needs no download.")
            if finding.status == "FAILED":
                print(finding, flush=True)
                failures += 1
            free_unused_memory(device)
    if left_out:
        print(f"\nOut of time, so not run: {', '.join(left_out)}. Choose one model with --models.")
    print(f"\n{failures} failed, in {time.monotonic() - start:.0f} s.")
    return 1 if failures else 0


def main() -> int:
    """Parse the command line, check and benchmark the GPU, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[VIT, "resnet50.a1_in1k"], help="timm names of the models to benchmark"
    )
    parser.add_argument("--random-weights", action="store_true", help="for a host without downloads")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    try:
        device = take_gpu()
    except UnusableGpu as error:
        print(f"gpu-check needs a GPU, and PyTorch cannot use one here: {error.__cause__}", file=sys.stderr)
        return 1
    options = Options(arguments.rounds, compile=device.type == "cuda", random_weights=arguments.random_weights)
    return run(device, arguments.models, options)


if __name__ == "__main__":
    sys.exit(main())
