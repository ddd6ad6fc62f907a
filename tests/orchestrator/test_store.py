"""The store: its tables, its checksums, its claims, and pruning."""

import errno
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow.parquet as pq
import pytest

import masksweep
from orchestrator.execute import evaluation
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.store import claims
from orchestrator.store.claims import Claim
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files
from tests.helpers import command, environment, open_cell, plan_of, run_here


def test_columns_keep_their_types_in_every_sweep(here):
    run_here(name="a")
    run_here(name="b", strategies=None, evaluations=[{"kind": "patch_drop", "drop": "25%"}])
    a, b = (pq.read_table(f"results/sweeps/{name}/results.parquet") for name in "ab")
    assert a.schema == b.schema
    trained = dict(metric="certified_accuracy", n=12, masks=3, train_patch_h=5, train_lr=0.001, drop=None)
    assert a.to_pylist()[2].items() >= trained.items()
    untrained = dict(strategy="pretrained", drop=0.25, grid="14x14", train_lr=None)
    assert b.to_pylist()[0].items() >= untrained.items()


def test_export(here):
    run_here(datasets=[{"name": "=cmd()", "kind": "digits", "limit": 12}], seeds=[0, 1])
    for file, code in (("r.csv", 0), ("r.parquet", 0), ("r.xls", 2)):
        assert command("export", "s.yaml", "--evaluation", "certify", "-o", file).code == code
    text, typed = pd.read_csv("r.csv"), pd.read_parquet("r.parquet")
    assert len(typed) == 24
    assert list(text) == list(typed)
    assert (text["dataset"][0], typed["dataset"][0]) == ("'=cmd()", "=cmd()")
    assert json.loads(text["one_mask"][0]) == typed["one_mask"][0].tolist()
    assert "Did you mean 'certify'" in command("export", "s.yaml", "--evaluation", "certfy", "-o", "r.csv").text


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json", "rows.parquet"])
def test_a_damaged_file_is_never_trusted(here, name):
    opened = run_here()
    before, path = masksweep.rows("s"), sorted(here.glob(f"results/steps/*/{name}"))[0]
    data = path.read_bytes()
    path.write_bytes(
        data.replace(b'"seconds": 0', b'"seconds": 1') if name == "manifest.json" else data[:-9] + b"?" + data[-8:]
    )
    (problem,) = opened.store.verify(opened.states[0].record.step_ids)
    assert f"{name} is damaged" in problem
    assert OpenedSweep.named(opened.store, "s").states[0].status == "waiting"
    assert run_here().states[0].status == "done"
    pd.testing.assert_frame_equal(masksweep.rows("s"), before)


def test_rows_from_other_weights_do_not_count(here):
    opened = run_here()
    trained = opened.states[0].training
    opened.store.forget(trained.id)
    opened.store.commit(trained.identity, {"model.safetensors": b"other"}, trained.result, trained.provenance)
    assert OpenedSweep.named(opened.store, "s").states[0].missing == [opened.states[0].record.evaluations[0].id]


def test_saved_chunks_are_reused_and_a_damaged_one_is_redone(here, monkeypatch):
    replica, runs, real = open_cell(plan_of(strategies=None)), [], evaluation.run_chunk
    monkeypatch.setattr(evaluation, "run_chunk", lambda *a, **k: runs.append(1) or real(*a, **k))
    ids = replica.cell.missing_steps()
    replica.evaluations.evaluate(ids, iter([0, 1, 9]).__next__)
    next(here.glob("results/work/*/given/0")).write_bytes(b"x" * 99)
    replica.evaluations.evaluate(ids, itertools.count().__next__)
    assert not replica.evaluations.finish(ids)
    assert len(runs) == 4
    assert "damaged" in replica.cell.notes[0]
    assert not replica.cell.missing_steps()
    assert not replica.store.files.names("work")


def test_a_full_disk_keeps_the_old_file(here, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = Files("results")
    files.write("a/b", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match="No space left on device. Free some space"):
        files.write("a/b", b"new")
    assert files.read("a/b") == b"old"
    assert os.listdir("results/a") == ["b"]


def test_racing_claims_never_overlap(here):
    files, inside = Files("results"), []

    def contend(number):
        claim = Claim(files, ["shared", f"own {number}"])
        while not claim.try_acquire():
            pass
        inside.append(number)
        time.sleep(0.02)
        alone = inside == [number]
        inside.remove(number)
        claim.release()
        return alone

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(contend, range(16)))


def test_dead_holders_do_not_block(here, monkeypatch):
    script = "from orchestrator.store import claims, files; claims.Claim(files.Files('results'), ['k']).try_acquire()"
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
    files, (path,) = Files("results"), here.glob("results/claims/*.json")
    left = json.loads(path.read_text())
    first = Claim(files, ["k"])
    assert first.try_acquire()
    assert Claim(files, ["k"]).acquire_unless_held(print).pid == os.getpid()
    first.release()
    path.write_text(json.dumps(left | {"machine": "far-away"}))
    second = Claim(files, ["k"])
    assert not second.try_acquire()
    assert "far-away" in str(second.blocker)
    monkeypatch.setattr(claims, "LEASE_SECONDS", 1)
    assert second.acquire_unless_held(print) is None
    assert second.blocker is None
    second.release()


def test_prune_spares_what_is_mapped_or_claimed(here):
    old = run_here(seeds=[0, 1, 2])
    run_here(name="other", seeds=[1])
    run_here(seeds=[0])
    training, certification = old.states[2].record.step_ids
    assert "Nothing was deleted" in command("prune").text
    assert len(os.listdir("results/steps")) == 6
    claim = Claim(old.store.files, [training])
    assert claim.try_acquire()
    assert certification[:10] in command("prune", "--yes").text
    assert len(os.listdir("results/steps")) == 5
    claim.release()
    mine = [here / "results" / name for name in ("shared/data.bin", "work/notes.txt", "sweeps/.DS_Store")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert command("prune", "--yes").code == 0
    assert all(path.exists() for path in mine)
    assert command("prune", "--store", here, "--yes").code == 2
    assert set(os.listdir("results/steps")) == {step for state in old.states[:2] for step in state.record.step_ids}
