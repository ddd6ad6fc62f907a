"""A store whose reads or writes fail is retried or reported. It is never taken to be empty."""

import errno
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from pyarrow import fs

import masksweep
from orchestrator.run.store_setup import claim_sweep
from orchestrator.store import claims, layout, outages
from orchestrator.store.claims import Claim
from orchestrator.store.steps import Store
from tests.helpers import command, run_here, without_ray, write_sweep

SEARCH = {
    "datasets": [{"name": "digits", "limit": {"train": 16, "eval": 8}, "holdout": "10%"}],
    "train": {"epochs": 2, "batch_size": 16, "lr": [0.01, 0.02]},
    "tune": {"by": {"kind": "patch_drop", "drop": "25%", "grid": "4x4"}},
    "evaluations": [{"kind": "certify", "masks": 2}],
    "resources": {"store_wait_seconds": 0.01},
}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """Give up on a failing store at once, and renew no claim during the test."""
    monkeypatch.setattr(outages, "READER_SECONDS", 0.01)
    monkeypatch.setattr(outages, "LONGEST_PAUSE", 0.001)
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 3600)


class FaultyDisk:
    """Counts the operations on the folder `results`, and calls `fault(path)` before each, which may raise."""

    def __init__(self, monkeypatch):
        self.fault, self.count = lambda path: None, 0
        disk, real_class, real_replace = self, fs.LocalFileSystem, os.replace

        class Watched:
            def __getattr__(self, name):
                method = getattr(real_class(), name)
                return disk.watched(method) if callable(method) else method

        monkeypatch.setattr("orchestrator.store.files.fs", SimpleNamespace(**vars(fs) | {"LocalFileSystem": Watched}))
        monkeypatch.setattr(os, "replace", lambda old, new: self.watched(lambda _: real_replace(old, new))(new))

    def watched(self, operation):
        def call(target, **options):
            path = str(getattr(target, "base_dir", target))
            if "/results/" in path:
                self.count += 1
                self.fault(path)
            return operation(target, **options)

        return call

    def fail(self, code, part):
        """Fail every operation on a path that contains `part`, with this errno."""

        def fault(path):
            if part in path:
                raise OSError(code, os.strerror(code))

        self.fault = fault

    def fail_nth(self, number, code, for_good):
        """Fail the nth operation from now and, if `for_good`, every later one on the same path."""
        self.count, broken = 0, set()

        def fault(path):
            if self.count == number or path in broken:
                broken.update([path] if for_good else [])
                raise OSError(code, os.strerror(code))

        self.fault = fault

    def mend(self):
        """Stop failing, and count from zero again."""
        self.fault, self.count = lambda path: None, 0


@pytest.fixture
def disk(here, monkeypatch):
    """A `FaultyDisk` under the current folder's store."""
    return FaultyDisk(monkeypatch)


def step_files():
    """Return the contents of every finished step's files, by path."""
    return {path: path.read_bytes() for path in Path("results/steps").glob("*/*")}


def masksweep_without_ray(*arguments):
    with without_ray():
        return command(*arguments)


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_no_verb_takes_an_unreadable_manifest_for_an_unfinished_step(disk, code):
    opened = run_here(seeds=[0, 1], resources={"store_wait_seconds": 0.01})
    before = step_files()
    disk.fail(code, f"{opened.states[1].record.training}/manifest.json")
    for verb in ("status", "export -o r.csv", "report", "sync", "save-model seed=1 -o m", "plan", "run"):
        name, *options = verb.split()
        done = masksweep_without_ray(name, "s.yaml", *options)
        assert done.code == 2, verb
        assert f"manifest.json: {os.strerror(code)}" in done.text, verb
    with pytest.raises(masksweep.StoreError):
        masksweep.results("s")
    assert step_files() == before
    assert not Path("r.csv").exists()


def test_an_unreadable_manifest_is_never_overwritten(disk):
    opened = run_here()
    trained, before = opened.states[0].training, step_files()
    disk.fail(errno.EIO, "manifest.json")
    with pytest.raises(masksweep.StoreError):
        opened.store.commit(trained.identity, {"model.safetensors": b"late"}, {}, {})
    assert step_files() == before


def a_training_to_commit_again():
    """Return a store, with the manifest and files of a training that it has finished and then forgotten."""
    opened = run_here()
    trained = opened.states[0].training
    files = {name: opened.store.read(trained, name) for name in trained.files}
    opened.store.forget(trained.id)
    return opened.store, trained, files


def test_a_finished_step_does_not_fail_because_its_leftovers_cannot_be_deleted(disk):
    store, trained, files = a_training_to_commit_again()
    disk.fail(errno.EACCES, layout.work_folder(trained.id))
    assert store.commit(trained.identity, files, trained.result, trained.provenance) == trained


def test_an_unreadable_claim_is_not_taken(disk):
    files = run_here().store.files
    holder = Claim(files, ["step"])
    holder.try_acquire()
    disk.fail(errno.EIO, holder.token)
    with pytest.raises(masksweep.StoreError):
        Claim(files, ["step"]).try_acquire()
    disk.mend()
    assert files.names("claims") == [f"{holder.token}.json"]
    holder.release()


def test_an_unreadable_record_is_not_called_damaged(disk):
    run_here(**SEARCH)
    for part in ("/search/", "/kept/", "sweep.json", "masksweep-store.json"):
        disk.fail(errno.EIO, part)
        done = masksweep_without_ray("run", "s.yaml")
        assert done.code == 2, part
        assert "Input/output error" in done.text, part
        assert "damaged" not in done.text, part


FAULTS = [(errno.EIO, False), (errno.EIO, True), (errno.EACCES, False), (errno.EACCES, True), (errno.ENOSPC, False)]


def failing_in_turn(disk, prepare, arguments, samples):
    """Run a command undisturbed, then with each kind of fault at a sample of its operations. Yield its exit codes."""
    prepare()
    disk.mend()
    assert masksweep_without_ray(*arguments).code == 0
    operations, rng = disk.count, random.Random(0)
    yield 0
    for code, for_good in FAULTS:
        for number in rng.sample(range(1, operations + 1), samples):
            prepare()
            disk.fail_nth(number, code, for_good)
            done = masksweep_without_ray(*arguments)
            disk.mend()
            print(errno.errorcode[code], for_good, number, done.text)
            if (code, for_good) == (errno.EIO, False):
                assert done.code == 0
            if done.code:
                assert os.strerror(code) in done.text
                assert "damaged" not in done.text
            yield done.code


def restored_from(copy):
    """Return a function that deletes a command's outputs, and puts the store back as in the folder `copy`."""

    def restore():
        for name in ("results", "paper"):
            shutil.rmtree(name, ignore_errors=True)
        Path("r.parquet").unlink(missing_ok=True)
        if copy:
            shutil.copytree(copy, "results")

    return restore


@pytest.mark.heavy
def test_a_run_with_a_fault_anywhere_ends_right_or_resumes(disk, monkeypatch):
    monkeypatch.setattr(Claim, "_keep_renewing", lambda self: None)  # so that the operations come in one order
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.05)
    write_sweep(**SEARCH)
    expected = None
    for code in failing_in_turn(disk, restored_from(None), ["run", "s.yaml"], samples=2):
        finished = {path: path.read_bytes() for path in Path("results/steps").glob("*/manifest.json")}
        if code:
            assert masksweep_without_ray("run", "s.yaml").code == 0
        assert finished.items() <= step_files().items()
        expected = masksweep.rows("s", "certify") if expected is None else expected
        pd.testing.assert_frame_equal(masksweep.rows("s", "certify"), expected)


def test_an_export_with_a_fault_anywhere_is_whole_or_absent(disk):
    run_here(seeds=[0, 1, 2])
    shutil.move("results", "copy")
    for code in failing_in_turn(disk, restored_from("copy"), ["export", "s", "-o", "r.parquet"], samples=5):
        assert not Path("r.parquet").exists() if code else len(pd.read_parquet("r.parquet")) == 36
        assert len(masksweep.rows("s")) == 36


@pytest.mark.heavy
def test_a_report_with_a_fault_anywhere_is_whole_or_absent(disk, monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.background.BackgroundMirror.finish", lambda *args: None)
    run_here(seeds=[0, 1])
    shutil.move("results", "copy")
    expected = None
    for code in failing_in_turn(disk, restored_from("copy"), ["report", "s", "-o", "paper", "--figures", 0], samples=3):
        tables = {path: path.read_bytes() for path in Path("paper/tables").glob("*")}
        expected = expected or tables
        assert tables == ({} if code else expected)
        assert len(masksweep.rows("s")) == 24


def test_a_prune_with_a_fault_anywhere_deletes_nothing_that_is_wanted(disk):
    run_here(seeds=[0, 1, 2])
    run_here(name="other", seeds=[1])
    run_here()
    shutil.move("results", "copy")
    for code in failing_in_turn(disk, restored_from("copy"), ["prune", "--yes"], samples=5):
        assert [len(masksweep.rows(name)) for name in ("s", "other")] == [12, 12]
        assert code or len(os.listdir("results/steps")) == 4


def test_a_manifest_that_nfs_remembers_as_missing_is_found(disk, monkeypatch):
    """A client forgets that a name was missing when it opens the name's folder again."""
    step = run_here().states[0].record.training
    stale, real = {f"/steps/{step}", f"/steps/{step}/manifest.json"}, os.scandir

    def fault(path):
        if any(name in path for name in stale):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")

    def scandir(folder):
        stale.difference_update([name for name in stale if str(folder).endswith(os.path.dirname(name))])
        return real(folder)

    disk.fault = fault
    monkeypatch.setattr(os, "scandir", scandir)
    assert Store("results").manifest(step) is not None


def test_a_commit_that_was_cut_off_does_not_replace_a_step_that_finished_meanwhile(disk):
    _, trained, files = a_training_to_commit_again()

    def finish_elsewhere(problem):
        disk.mend()
        Store("results").commit(trained.identity, files, trained.result, trained.provenance)

    disk.fail(errno.EIO, "model.safetensors")
    cut_off = Store("results", outages.Patience(60, finish_elsewhere))
    assert cut_off.commit(trained.identity, {"model.safetensors": b"late"}, {}, {}) == trained
    assert not cut_off.verify([trained.id])


def test_a_launcher_that_was_replaced_while_it_was_cut_off_writes_nothing(disk):
    run_here()

    def take_over(problem):
        disk.mend()
        shutil.rmtree("results/claims")

    store = Store("results", outages.Patience(60, take_over))
    with claim_sweep(store, "s", None), pytest.raises(masksweep.StoreError, match="another launcher took over"):
        disk.fail(errno.EIO, "sweep.json")
        store.files.write("sweeps/s/sweep.json", b"stale")
    assert len(masksweep.rows("s")) == 12


def test_a_late_renewal_does_not_yield_to_one_who_is_only_trying(here):
    files = run_here().store.files
    holder, waiter = Claim(files, ["step"]), Claim(files, ["step"])
    holder.try_acquire()
    waiter._write(0)
    holder._renewed = 0
    assert holder._renew(2)
    waiter._write(1)
    holder._renewed = 0
    assert not holder._renew(3)
