"""`masksweep prune` deletes only the steps that no sweep wants."""

import errno
import os
import shutil

import pytest

import masksweep
from tests.gcs import gcs_store
from tests.helpers import (
    ROOT,
    command,
    run_here,
    write_folders,
    write_image,
)

SEARCH = {
    "datasets": [{"name": "digits", "limit": {"train": 16, "eval": 8}, "holdout": "10%"}],
    "train": {"epochs": 2, "batch_size": 16, "lr": [0.01, 0.02]},
    "tune": {"by": {"kind": "patch_drop", "drop": "25%", "grid": "4x4"}},
    "evaluations": [{"kind": "certify", "masks": 2}],
    "resources": {"store_wait_seconds": 0.01},
}


def test_a_store_on_gcs_is_listed_counted_and_pruned_rightly(here):
    with gcs_store() as location:
        run_here(location=location, seeds=[0, 1])
        opened = run_here(location=location)
        store, (state,) = opened.store, opened.states
        assert state.status == "done"
        assert store.sweep_names() == ["s"]
        assert len(store.files.names("steps")) == 4
        assert store.manifests({*state.record.step_ids, *map(str, range(70))}).keys() == set(state.record.step_ids)
        assert "Freed" in command("prune", "--store", location, "--yes").text
        assert set(store.files.names("steps")) == set(state.record.step_ids)
        assert not store.files.names("work")
        assert len(masksweep.rows("s", store=location)) == 12
        store.fail("f" * 64, "a cause", {})
        store.files.write(f"steps/{state.record.training}/curves.parquet", b"damaged")
        assert store.files.names("failures") == ["f" * 64]
        assert len(store.verify(state.record.step_ids)) == 1


def test_prune_refuses_steps_without_any_sweep(here):
    run_here()
    shutil.rmtree("results/sweeps")
    refused = command("prune", "--yes")
    assert refused.code == 2
    assert "no sweep" in refused.text
    assert len(os.listdir("results/steps")) == 2


def test_prune_keeps_what_the_file_names_after_a_run_with_overrides(here, capsys):
    run_here(seeds=[0, 1, 2])
    run_here(file="s.yaml", overrides=["seeds=[7]"])
    capsys.readouterr()
    run_here(file="s.yaml", overrides=["seeds=[0]"])
    said = capsys.readouterr().out
    assert "leave out 3 finished cells" in said
    assert "rand seed=1" in said
    assert set(masksweep.results("s")["seed"]) == {0}
    listed = command("prune", "--yes").text
    assert listed.count("digits tiny rand seed=7") == 2
    assert len(os.listdir("results/steps")) == 6


def test_prune_keeps_every_part_of_a_file_that_has_only_run_in_parts(here):
    for seed in (0, 1):
        run_here(seeds=[0, 1], overrides=[f"seeds=[{seed}]"])
    assert command("prune", "--yes").code == 0
    assert len(os.listdir("results/steps")) == 4


def test_prune_keeps_the_parts_that_ran_after_the_data_changed(here):
    run_here(datasets=[{"name": "d", "path": write_folders("d")}], seeds=[0, 1])
    write_image("d/train/cat/0.png", 99)
    first, _ = (run_here(file="s.yaml", overrides=[f"seeds=[{seed}]"]) for seed in (0, 1))
    assert command("prune", "--yes").code == 0
    assert set(os.listdir("results/steps")) >= set(first.states[0].manifests)


def test_prune_keeps_a_released_stores_cells_after_a_run_with_overrides(here):
    shutil.copytree(ROOT / "tests/fixtures/store-format-1", "results")
    run_here(file="results/fixture.yaml", overrides=["strategies=[pretrained]"])
    assert command("prune", "--yes").code == 0
    assert len(os.listdir("results/steps")) == 5


def test_prune_runs_on_a_full_disk(here, monkeypatch):
    def full_until_a_step_has_gone(descriptor):
        if len(os.listdir("results/steps")) == 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    run_here(seeds=[0, 1])
    kept = run_here().states[0].record.step_ids
    monkeypatch.setattr(os, "fsync", full_until_a_step_has_gone)
    assert command("prune", "--yes").code == 0
    assert set(os.listdir("results/steps")) == set(kept)


def interrupted_in_its_search(monkeypatch, **sweep):
    """Start a tuned sweep, and interrupt it before its study is decided."""

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("orchestrator.run.sweep_run.demand_of", interrupt)
        run_here(**sweep)


@pytest.mark.parametrize("record_is_lost", [False, True])
def test_prune_keeps_the_winners_while_another_search_is_undecided(here, monkeypatch, record_is_lost):
    """An older store has no record of its winners in that state."""
    run_here(name="s", seeds=[5], strategies=["cutout"])
    tuned = SEARCH | {"seeds": [0, 1]}
    sweep = run_here(**tuned).sweep
    assert any(cell.selected for cell in sweep.cells)
    wanted = sweep.step_ids
    interrupted_in_its_search(monkeypatch, **tuned, strategies=["rand", "plain"])
    if record_is_lost:
        shutil.rmtree("results/sweeps/s/kept")
    assert "cutout" in command("prune", "--yes").text
    assert set(os.listdir("results/steps")) == wanted
    run_here(**tuned | {"strategies": ["plain"]})
    assert "digits tiny rand" in command("prune", "--yes").text
    assert wanted.isdisjoint(os.listdir("results/steps"))
