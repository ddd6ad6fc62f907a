"""A store that goes away for a while, as a lost mount does, is waited for and never made again."""

import contextlib
import json
import os
import threading
import time
from pathlib import Path

import pytest

import masksweep
from orchestrator.store import claims, outages
from orchestrator.store.claims import Claim
from orchestrator.store.steps import Store
from orchestrator.tracking import mirror
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tasks.models.model import ModelInfo
from tests.helpers import away, command, run_here, wait_until, without_ray, write_sweep


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """Give up on a failing store at once, and renew no claim during the test."""
    monkeypatch.setattr(outages, "READER_SECONDS", 0.01)
    monkeypatch.setattr(outages, "LONGEST_PAUSE", 0.001)
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 3600)


def masksweep_without_ray(*arguments):
    with without_ray():
        return command(*arguments)


@pytest.mark.parametrize("leaving", ["nothing", "file", "folder"])
def test_a_store_that_is_away_is_neither_empty_nor_made_again(here, leaving):
    opened = run_here()
    store, step = opened.store, opened.states[0].record.training
    with away(leaving):
        for operation in (
            lambda: store.manifest(step),
            lambda: store.sweep_names(),
            lambda: store.files.is_file("x"),
            lambda: store.files.write("work/x", b""),
            lambda: store.forget(step),
        ):
            with pytest.raises(masksweep.StoreError, match="cannot reach the store.*Gave up after waiting"):
                operation()
    assert store.manifest(step) == opened.states[0].training


def away_until_waited_for(monkeypatch, owner, method):
    """Take the store away just before the method's next call, and bring it back a moment later."""
    real, outage = getattr(owner, method), contextlib.ExitStack()

    def leaving(*args, **kwargs):
        monkeypatch.setattr(owner, method, real)
        outage.enter_context(away("file"))
        threading.Timer(0.2, outage.close).start()
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, method, leaving)


def test_a_parents_weights_are_waited_for(here, monkeypatch):
    run_here()
    child = {"name": "child", "models": [{"name": "m", "weights": {"sweep": "s"}}]}
    monkeypatch.setattr(
        "orchestrator.run.sweep_run.demand_of", lambda *args: away_until_waited_for(monkeypatch, ModelInfo, "build")
    )
    assert run_here(**child).states[0].status == "done"


def test_a_run_gives_up_after_the_time_that_it_was_given(here, monkeypatch):
    outage = contextlib.ExitStack()
    monkeypatch.setattr("orchestrator.run.sweep_run.write_results", lambda *args: outage.enter_context(away("file")))
    monkeypatch.setattr("orchestrator.run.sweep_run.demand_of", lambda *args: None)
    done = masksweep_without_ray("run", write_sweep(resources={"store_wait_seconds": 0.05}))
    assert done.code == 2
    assert done.text.count("Waiting up to") == 1
    assert "Gave up after waiting" in done.text


def test_a_file_in_place_of_the_store_fails_at_once(here):
    Path("results").touch()
    done = masksweep_without_ray("run", write_sweep())
    assert done.code == 2
    assert "Not a directory" in done.text
    assert "Waiting" not in done.text


def as_if_elsewhere(claim, seconds_ago):
    """Rewrite a claim so that it seems to be another machine's, last renewed some time ago."""
    path, then = Path("results", claim.name), time.time() - seconds_ago
    path.write_text(json.dumps(json.loads(path.read_text()) | {"machine": "far-away"}))
    os.utime(path, (then, then))


def test_claims_outlive_an_outage_that_is_longer_than_their_lease(here):
    files = run_here().store.files
    holder = Claim(Store("results").files, ["step"])
    holder.try_acquire()
    as_if_elsewhere(holder, seconds_ago=300)
    stranger = Claim(Store("results").files, ["another step"])
    assert stranger.try_acquire()
    with away("file"), pytest.raises(masksweep.StoreError):
        files.patience.seconds = 0.05
        files.read("x")
    latecomer = Claim(files, ["step"])
    assert not latecomer.try_acquire()
    assert latecomer.blocker.token == holder.token
    for claim in (holder, stranger):
        claim.release()


def test_a_claim_that_was_taken_during_an_outage_has_lapsed(here, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.05)
    run_here()
    holder = Claim(Store("results", outages.Patience(60)).files, ["step"])
    holder.try_acquire()
    with away("file"):
        wait_until(lambda: holder.files.patience.problem, 5)
        Path("away", holder.name).unlink()
    wait_until(lambda: holder.lapsed, 5)


def test_the_mirror_does_not_make_a_store_that_is_away(here, monkeypatch):
    opened, outage, real = run_here(), contextlib.ExitStack(), mirror.import_mlflow
    monkeypatch.setattr(mirror, "import_mlflow", lambda: outage.enter_context(away("nothing")) or real())
    with outage, pytest.raises(masksweep.StoreError):
        sync_sweep(opened, Tracking())
