"""What the mirror in MLflow holds, and the readings of a device's use that it shows."""

import getpass
from types import SimpleNamespace

import pytest
import torch

import masksweep
from orchestrator.console.redaction import redact
from orchestrator.execute import usage
from orchestrator.results.opened_sweep import OpenedSweep
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.measurements import metric_key
from orchestrator.tracking.mirror import Mirror, sync_sweep
from tests.helpers import run_here
from tests.standin import StandIn


def test_two_mirrors_make_one_run_and_new_weights_replace_it(here):
    opened = run_here()
    mirrors = [Mirror(opened.store, opened.sweep, Tracking()) for _ in range(2)]
    for mirror in mirrors:
        mirror.everything(opened.states)
    client = mirror.client
    (run,) = client.search_runs([mirror.experiment])
    assert len(client.get_metric_history(run.info.run_id, "train/loss")) == 1

    old = opened.states[0].training
    files = {name: opened.store.read(old, name) for name in old.files} | {"model.safetensors": b"other"}
    opened.store.forget(old.id)
    opened.store.commit(old.identity, files, old.result, old.provenance)
    mirror.everything(OpenedSweep.named(opened.store, "s").states)
    (fresh,) = client.search_runs([mirror.experiment])
    assert fresh.info.run_id != run.info.run_id
    assert not any(key.startswith("certify") for key in fresh.data.metrics)


def test_a_run_has_its_series_its_origins_and_its_devices_use(here, monkeypatch):
    monkeypatch.setattr(usage, "FIRST_INTERVAL", 1e-3)
    drops = {"kind": "patch_drop", "grid": 4, "drop": [0, 0.125, 0.5]}
    opened = run_here(evaluations=[drops, {"kind": "certify", "masks": [2, 3], "patch": ["3px", "5px"]}])
    mirror, values = sync_sweep(opened, Tracking()), masksweep.results("s").set_index(["title", "metric"])["value"]
    (run,) = sync_sweep(opened, Tracking()).client.search_runs([mirror.experiment])

    def points(key):
        return sorted((point.step, point.value) for point in mirror.client.get_metric_history(run.info.run_id, key))

    (against_drop,) = [key for key in run.data.metrics if key.startswith("series/patch_drop")]
    assert against_drop.endswith("/accuracy by information lost in pct x10")
    assert points(against_drop) == list(zip((0, 125, 500), values[:, "accuracy"], strict=True))
    assert points("series/certify/3x3/defended_accuracy by patch side in px") == [
        (side, values[f"certify/{side}px/3x3", "defended_accuracy"]) for side in (3, 5)
    ]
    assert all(run.data.metrics[metric_key(*key)] == value for key, value in values.items())

    assert (run.data.tags["mlflow.user"], run.data.tags["mlflow.source.name"]) == (getpass.getuser(), f"{here}/s.yaml")
    inputs = [{tag.key: tag.value for tag in one.tags} | vars(one.dataset) for one in run.inputs.dataset_inputs]
    training, scored = sorted(inputs, key=lambda one: one["mlflow.data.context"], reverse=True)
    assert (scored["_name"], scored["split"]) == ("digits", "test")
    assert scored["fingerprint"] != training["fingerprint"]
    assert training["fingerprint"] == opened.states[0].training.identity["data"]
    assert points("system/cpu_utilization_percentage")
    assert run.data.metrics["system/process_memory_usage_megabytes"] > 100


SCALED = """
import masksweep

@masksweep.register
class Scaled(masksweep.Evaluation):
    kind = "scaled"
    gain: int = 1

    def run(self, chunk, prepared):
        return masksweep.Outcome({"ink": [%d * self.gain] * len(chunk)})

    def metrics(self, rows):
        return {"ink": rows["ink"]}
"""


def test_a_series_never_mixes_the_results_of_two_versions_of_a_plug_in(here):
    for factor, gains in ((10, [1, 9]), (100, [1, 5])):
        (here / "p.py").write_text(SCALED % factor)
        opened = run_here(plugins=["p.py"], strategies=None, evaluations=[{"kind": "scaled", "gain": gains}])
        mirror = sync_sweep(opened, Tracking())
    (run,) = mirror.client.search_runs([mirror.experiment])
    history = mirror.client.get_metric_history(run.info.run_id, "series/scaled/ink by gain")
    assert sorted((point.step, point.value) for point in history) == [(1, 100), (5, 500)]


def test_a_long_steps_readings_stay_few_and_keep_their_mean(monkeypatch):
    """A clock that moves one second a tick, with one of two threads busy."""
    clock = SimpleNamespace(now=0, time=lambda: clock.now, process_time=lambda: clock.now)
    monkeypatch.setattr(usage, "time", clock)
    meter = usage.UsageMeter(torch.device("cpu"), threads=2)
    for second in range(5000):
        clock.now = second
        meter.tick()
    taken = meter.take()
    busy = taken["readings"]["cpu_utilization_percentage"]
    assert set(busy) == {50}
    assert usage.MOST_READINGS / 2 <= len(busy) == len(taken["times"]) - 1 < usage.MOST_READINGS
    assert taken["times"][-1] > 4800
    assert meter.take()["times"][0] == taken["times"][-1]


@pytest.mark.parametrize(("kind", "has_a_load"), [("cuda", True), ("mps", False)])
def test_a_cards_use_is_read_without_waiting_for_it(monkeypatch, kind, has_a_load):
    monkeypatch.setattr(usage, "FIRST_INTERVAL", 1e-6)
    with StandIn(kind) as card:
        readings = usage.UsageMeter(card.device, threads=1).take()["readings"]
    assert readings.get("gpu_0_utilization_percentage") == ([87] if has_a_load else None)
    assert "gpu_0_memory_usage_megabytes" in readings
    assert not card.waits


def test_metric_keys():
    assert metric_key("certify/39px/6x6", "certified_accuracy") == "certify/39px/6x6/certified_accuracy"
    assert metric_key("a/50%/../<b>", "accuracy") == "a/50pct/_./_b_/accuracy"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot open s3://KEY:se/cr+et@bucket/x: denied", "cannot open s3://bucket/x: denied"),
        ("https://token@host:5000/a?x=1&access_token=abc", "https://host:5000/a?x=1&access_token=***"),
        ("http://host:5000/@page and me@example.org", "http://host:5000/@page and me@example.org"),
    ],
)
def test_credentials_are_taken_out(text, shown):
    assert redact(text) == shown
