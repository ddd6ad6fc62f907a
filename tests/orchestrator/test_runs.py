"""The command, with a private Ray and real MLflow."""

import os
import re
import select
import shutil
import socket
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import masksweep
from orchestrator.results.opened_sweep import OpenedSweep
from tests.helpers import CNN, TINY, command, run_here, write_sweep
from tests.processes import MASKSWEEP, Launched, run

pytestmark = pytest.mark.heavy

TROUBLE = """
import os, masksweep

@masksweep.register
class Raises(masksweep.Strategy):
    kind = "raises"

    def choose(self, batch):
        with open(LOG, "a") as file:
            print("raised", file=file)
        raise ValueError("no such mask")

@masksweep.register
class Dies(masksweep.Strategy):
    kind = "dies"

    def choose(self, batch):
        with open(LOG, "a") as file:
            print("died", file=file)
        os._exit(7)
"""


def mlflow_runs(uri):
    """Return a client, and the sweep's runs by name."""
    client = mlflow.MlflowClient(uri)
    return client, {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("s").experiment_id])
    }


def test_a_sweep_runs_fails_in_part_and_rests(here, warm_subprocesses, monkeypatch, capsys):
    """One cell raises, one diverges, and one kills its replica at every try."""
    (here / "tasks.py").write_text("raise SystemExit('the wrong tasks')")
    (here / "trouble.py").write_text(f"LOG = {str(here / 'tries')!r}" + TROUBLE)
    (long := here / ("t" * (120 - len(str(here))))).mkdir()
    strategies = ["greedy", "raises", {"name": "nan", "kind": "plain", "train": {"lr": 1e30, "epochs": 3}}, "dies"]
    write_sweep(
        strategies=strategies,
        plugins=["trouble.py"],
        resources={"replicas": 1, "cpus_per_replica": 1, "max_concurrent": 1},
    )
    with monkeypatch.context() as patch, pytest.raises(masksweep.SweepFailed) as failed:
        patch.setenv("TMPDIR", str(long))
        masksweep.run("s.yaml")
    text = capsys.readouterr().out + str(failed.value)
    assert "dies failed: its processes died 4 times" in text
    assert text.count("Resuming") == 3
    assert "Traceback" not in text
    assert "ValueError: no such mask" in text
    assert "loss became nan" in text
    assert "Next: masksweep status s.yaml" in text
    assert (here / "tries").read_text().split() == ["raised", *["died"] * 4]
    assert "(_Actor pid=" not in text
    assert text.count("Running on cpu.") == 1
    assert "1 done, 3 failed" in command("status", "s.yaml").text

    client, runs = mlflow_runs(f"sqlite:///{here}/results/mlflow.db")
    good = runs["digits tiny greedy"]
    assert {name: run.info.status for name, run in runs.items() if run is not good} == {
        "digits tiny raises": "FAILED",
        "digits tiny nan": "FAILED",
        "digits tiny dies": "FAILED",
    }
    results = pd.read_parquet("results/sweeps/s/results.parquet").set_index("metric")["value"]
    assert good.data.metrics["certify/5px/3x3/defended_accuracy"] == results["defended_accuracy"]
    assert good.data.params["train_lr"] == "0.001"
    assert len(client.get_metric_history(good.info.run_id, "train/loss")) == 1
    assert safetensors.torch.load_file(good.data.tags["weights"])
    assert len(client.list_artifacts(good.info.run_id, "pictures")) == 2

    write_sweep(strategies=["greedy"])
    (here / "results/sweeps/s/ray.log").unlink()
    assert "0 steps to run" in run("run", "s.yaml")
    assert not (here / "results/sweeps/s/ray.log").exists()
    assert mlflow_runs(f"sqlite:///{here}/results/mlflow.db")[1].keys() == runs.keys()


STUCK = """
import time, masksweep
from beside import SECONDS

@masksweep.register
class Stuck(masksweep.Strategy):
    kind = "stuck"

    def choose(self, batch):
        time.sleep(SECONDS)
"""


@pytest.mark.slow
def test_a_plug_in_that_never_returns_is_reported_and_not_called_saved(here):
    """The run is also behind an HTTP proxy, and under `uv run` if uv is installed."""
    (here / "stuck.py").write_text(STUCK)
    (here / "beside.py").write_text("SECONDS = 9999")
    (here / "project").mkdir()
    (here / "project/pyproject.toml").write_text('[project]\nname = "theirs"\nversion = "1"\n')
    write_sweep(plugins=["stuck.py"], strategies=["stuck"], resources={"replicas": 1, "stall_seconds": 8})
    uv = shutil.which("uv", path=Path(sys.executable).parent)
    through = [uv, "run", "--project", "project", "--active", "--no-sync", "--offline"] if uv else []
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        variables |= {"no_proxy": "", "NO_PROXY": "", "VIRTUAL_ENV": sys.prefix}
        with Launched(*through, MASKSWEEP, "run", "s.yaml", **variables) as launched:
            launched.until(lambda: "in choose (stuck.py:10)" in command("status", "s.yaml").text)
            launched.until(lambda: "has stalled" in launched.text)
            launched.process.terminate()
            text = launched.ends_with(143)
        assert not select.select([proxy], [], [], 0)[0], "something went to the proxy"
    assert "is lost for digits tiny stuck" in text
    assert "so far saved" not in text


INTO_A_CLOSED_PIPE = ("bash", "-o", "pipefail", "-c", '"$@" 2>&1 | head -n 1', "-")


def traced_run(*arguments):
    """Run the command cold, into a pipe that closes after one line.

    Return the system calls by which its processes listened or connected (None without strace), and its output.
    """
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "calls", "-yy"]
    strace += ["-e", "trace=bind,listen,connect", "-e", "signal=none"]
    with Launched(*INTO_A_CLOSED_PIPE, *(strace if shutil.which("strace") else []), MASKSWEEP, *arguments) as launched:
        shown = launched.ends_with(0)
    return Path("calls").read_text().splitlines() if shutil.which("strace") else None, shown


TwoRuns = namedtuple("TwoRuns", "on_one_replica on_two_replicas network_calls output")


@pytest.fixture(scope="module")
def two_replicas(tmp_path_factory):
    """One sweep run on one replica and on two, with the second run's network calls and output.

    Neither its 21 images to evaluate nor its last training batch, of one image, can be shared evenly.
    """
    sweep = {
        "datasets": [{"name": "digits", "limit": {"train": 9, "eval": 21}}],
        "train": {"epochs": 1, "batch_size": 4},
        "models": [TINY, CNN | {"image_size": 96}],  # batch norm over two values would magnify rounding
        "strategies": [
            "pretrained",
            "greedy",
            "recall",
            {"name": "adversarial", "steps": 1},
            {"name": "frozen", "kind": "greedy_3x3", "train": {"search": "frozen"}},
        ],
        "evaluations": [
            {"kind": "certify", "masks": 3},
            {"kind": "patch_drop", "drop": 0.5, "repeats": 2},
            {"kind": "attack", "defence": "jpeg", "target": "random", "steps": 2, "tries": 1, "starts": 2},
            {"kind": "adversarial_patch", "defence": "none", "steps": 1, "rotate": 30},
        ],
        "resources": {"replicas": 2, "cpus_per_replica": 1},
    }
    one, two = run_here(tmp_path_factory.mktemp("one"), **sweep), tmp_path_factory.mktemp("two")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(two)
        calls, shown = traced_run("run", write_sweep(**sweep))
    return TwoRuns(one, OpenedSweep.open("s", [], str(two / "results")), calls, shown)


def test_replicas_change_no_row_no_pick_and_no_weight(two_replicas):
    one, two = two_replicas.on_one_replica, two_replicas.on_two_replicas
    for kind in ("certify", "patch_drop", "attack", "adversarial_patch"):
        first, second = (
            masksweep.rows("s", kind, store=str(opened.store)).query("strategy == 'pretrained'")
            for opened in (one, two)
        )
        assert first["image"].nunique() == 21
        pd.testing.assert_frame_equal(first, second)
    for alone, shared in zip(one.states, two.states, strict=True):
        if alone.training:
            files = [(opened.store, state.training) for opened, state in ((one, alone), (two, shared))]
            torch.testing.assert_close(
                *(safetensors.torch.load(s.read(m, "model.safetensors")) for s, m in files), rtol=1e-3, atol=2e-5
            )
            assert np.array_equal(*(np.load(f"{s}/steps/{m.id}/picks.npz")["boxes"] for s, m in files))
            curves = [s.table(m, "curves.parquet").to_pandas()[["images", "loss", "search_passes"]] for s, m in files]
            pd.testing.assert_frame_equal(*curves, rtol=1e-4)
            assert shared.training.provenance["replicas"] == 2
            assert curves[1]["images"].tolist()[-1] == 9


def test_a_run_whose_output_is_closed_still_finishes_and_mirrors_its_results(two_replicas):
    alone, piped, _, shown = two_replicas
    assert shown.count("\n") == 1, "the pipe was not closed"
    results = pd.read_parquet(f"{piped.store}/sweeps/s/results.parquet")
    assert len(results) == len(masksweep.results("s", store=str(alone.store)))
    assert set(results["status"]) == {"done"}
    runs = mlflow_runs(f"sqlite:///{piped.store}/mlflow.db")[1]
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * len(piped.states)


def test_a_local_run_stays_on_loopback(two_replicas):
    if (calls := two_replicas.network_calls) is None:
        pytest.skip("needs strace")
    loopback = r"127\.0\.0\.1|\"::1\"|\[::1\]"
    listens = [call for call in calls if re.search(r"listen\(\d+<TCP", call)]
    connects = [call for call in calls if "connect(" in call and "AF_INET" in call]
    assert listens
    assert connects
    assert not [call for call in listens + connects if not re.search(loopback, call)]


def test_what_only_planning_can_refuse_leaves_nothing_though_ray_has_started(here):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        text = run("run", write_sweep(strategies=["gredy"]), code=2, TMPDIR=scratch)
        assert text.startswith("Error: s.yaml:")
        assert "Did you mean 'greedy'" in text
        assert text.count("\n") == 1
        assert os.listdir() == ["s.yaml"]
        assert not list(Path(scratch).glob("ms*"))


def test_resources_that_cannot_be_met_are_refused(here):
    assert "Lower resources.replicas" in run("run", write_sweep(), "resources.replicas=999", code=2)
    assert "cannot join" in run("run", "s.yaml", "--address", "127.0.0.1:1", code=2)


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="a Mac's GPU cannot be hidden")
def test_a_gpu_that_torch_cannot_use_is_never_replaced_by_the_cpu(here):
    text = run("run", write_sweep(resources={"gpus_per_replica": None}), code=1, CUDA_VISIBLE_DEVICES="99")
    assert re.search("cannot use the GPU that this replica was given: .*(NVIDIA|CUDA).*gpus_per_replica=0", text)
    assert "Running on" not in text
    assert "Resuming" not in text
    assert not list(here.glob("results/steps/*"))


@pytest.mark.slow
def test_a_team_that_cannot_connect_fails_once_in_its_librarys_words(here):
    text = run("run", write_sweep(resources={"replicas": 2}), code=1, GLOO_SOCKET_IFNAME="nowhere0")
    assert re.search("could not connect: .*nowhere0", text)
    assert "Resuming" not in text
    assert "memory" not in text
