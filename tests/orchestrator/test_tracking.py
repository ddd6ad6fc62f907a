import pytest

from orchestrator.console.redaction import redact
from orchestrator.results.opened import OpenedSweep
from orchestrator.results.tracking.connection import Tracking
from orchestrator.results.tracking.measurements import metric_key
from orchestrator.results.tracking.mirror import Mirror
from tests.helpers import run_here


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
    assert fresh.info.run_id != run.info.run_id and not any(key.startswith("certify") for key in fresh.data.metrics)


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
