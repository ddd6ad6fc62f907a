"""A cell's defended model, loaded through MLflow."""

import base64
import contextlib
import json
import os
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import numpy as np
import pytest
import safetensors.torch
import torch
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from PIL import Image
from sklearn.datasets import load_digits

import masksweep
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tests.fork_server import warm_python
from tests.helpers import CNN, command, free_port, lively, run_here, write_folders
from tests.processes import Launched, server, tracking_server

LOAD = """
import json, sys, mlflow, numpy as np
from PIL import Image
images = np.stack([np.asarray(Image.open(path)) for path in json.loads(sys.argv[1])])
print("LABELS", json.dumps([mlflow.pyfunc.load_model(uri).predict(images).tolist() for uri in sys.argv[2:]]))
"""


def digit_files():
    """Write 170 digits as image files, and return the setting that makes them a sweep's data set."""
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images[:170], digits.target, strict=False)):
        path = Path(f"d/{'val' if number < 40 else 'train'}/d{label}/{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * pixels).astype(np.uint8)).convert("RGB").save(path)
    return {"datasets": [{"name": "d", "path": "d", "preprocess": {"crop": 0.9, "mean": 0.3}}]}


@pytest.fixture(scope="module")
def half_trained(tmp_path_factory):
    """The weights of a CNN that has half learned the digits, so that its defence changes some labels."""
    train = {"epochs": 6, "optimizer": "adamw", "lr": 5e-3, "batch_size": 16}
    with contextlib.chdir(tmp_path_factory.mktemp("half-trained")):
        run_here(
            **digit_files(),
            models=[CNN],
            strategies=["plain"],
            train=train,
            evaluations=[{"kind": "certify", "masks": 1}],
        )
        return masksweep.load_model("s").model.state_dict()


@pytest.fixture
def opened(here, half_trained):
    """A finished sweep with two cells: the half-trained model as it is given, and trained a little further."""
    safetensors.torch.save_file(half_trained, "own.safetensors")
    return run_here(
        **digit_files(),
        models=[CNN | {"weights": "own.safetensors"}],
        strategies=["rand", "pretrained"],
        train={"epochs": 1, "optimizer": "adamw", "lr": 1e-3, "batch_size": 64},
        evaluations=[{"kind": "certify", "masks": [2, 3], "patch": "3px", "fill": "black"}],
    )


def sweeps_labels(strategy, store="results"):
    """Return the paths of the evaluated images, and the labels that the sweep's defended model gave them."""
    rows = masksweep.rows("s", store=store).query("strategy == @strategy and masks == 3")
    assert rows["defended"].nunique() > 1
    assert (rows["defended"] != rows["undefended"]).any()
    return [f"d/val/{image}" for image in rows["image"]], rows["defended"].tolist()


def in_a_new_process(tracking_uri, paths, *uris):
    """Return the labels that each logged model gives the images, when another process loads it."""
    with Launched(warm_python(), "-c", LOAD, json.dumps(paths), *uris, MLFLOW_TRACKING_URI=tracking_uri) as launched:
        return json.loads(launched.ends_with(0).split("LABELS")[1].splitlines()[0])


def runs_of(mirror):
    """Return a mirror's MLflow runs, by strategy."""
    return {run.data.params["strategy"]: run for run in mirror.client.search_runs([mirror.experiment])}


@pytest.fixture
def pointed_at(monkeypatch):
    """A function that sets MLflow's tracking URI for the rest of the test, and returns it."""

    def point(uri):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        return uri

    return point


@pytest.mark.heavy
def test_a_servers_model_gives_the_sweeps_labels_without_the_store(here, opened, pointed_at):
    (paths, trained), (_, given) = sweeps_labels("rand"), sweeps_labels("pretrained")
    with tracking_server(here / "server") as remote:
        assert command("sync", "s", "--tracking-uri", remote.uri, "--no-upload-weights").code == 0
        assert not list(here.glob("server/**/*.safetensors"))
        runs = runs_of(sync_sweep(opened, Tracking(pointed_at(remote.uri), upload_weights=False)))
        uris = [f"runs:/{runs[strategy].info.run_id}/model" for strategy in ("rand", "pretrained")]
        images = np.stack([np.asarray(Image.open(path)) for path in paths])
        assert mlflow.pyfunc.load_model(uris[0]).predict(images).tolist() == trained
        os.rename("results", "elsewhere")
        with pytest.raises(masksweep.InputError, match="set MASKSWEEP_STORE"):
            mlflow.pyfunc.load_model(uris[0])

        assert [command("sync", "s", "--store", "elsewhere").code for _ in range(2)] == [0, 0]
        assert len(list(here.glob("server/**/*.safetensors"))) == 2
        mlflow.register_model(uris[0], "defended")
        shutil.rmtree("elsewhere")
        os.remove("own.safetensors")
        assert in_a_new_process(remote.uri, paths, *uris, "models:/defended/1") == [trained, given, trained]
    assert {
        path.name for path in here.glob("server/**/artifacts/**/*") if path.is_file() and "models" in path.parts
    } == {*("MLmodel", "python_env.yaml", "requirements.txt", "config.json", "weights.json", "model.safetensors")}


@pytest.mark.heavy
def test_a_served_model_gives_eight_clients_the_labels_that_it_gives_one(here, pointed_at):
    """The model is large enough to reuse activations, and its head is centred so that its labels vary."""
    images = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    pixels = torch.nn.functional.interpolate(torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, 160, mode="bicubic")
    model = lively("resnet10t", num_classes=5)
    model.fc.bias.data -= model(pixels).mean(0).data
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    own = {"name": "resnet10t", "weights": "w.safetensors", "image_size": 160}
    mirror = sync_sweep(
        run_here(
            datasets=[{"name": "d", "path": write_folders("d", ["val"], "abcde", each=1)}],
            models=[own | {"preprocess": {"mean": 0.5, "std": 0.5, "crop": 1}}],
            strategies=None,
        ),
        Tracking(uri := pointed_at(f"sqlite:///{here}/results/mlflow.db")),
    )
    (logged,), port = mirror.client.search_logged_models([mirror.experiment]), free_port()

    def ask(image, **more):
        inputs = [image if isinstance(image, str) else image.tolist()]
        body, headers = json.dumps({"inputs": inputs} | more).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
        ) as reply:
            return json.load(reply)["predictions"][0]

    serve = "-m", "mlflow", "models", "serve", "-m", logged.model_uri, "--env-manager", "local", "--port", port
    (here / "uvicorn").write_text(f'#!/bin/sh\nexec "{warm_python()}" -m uvicorn "$@"\n')  # which MLflow starts
    (here / "uvicorn").chmod(0o700)
    path = f"{here}{os.pathsep}{os.environ['PATH']}"
    with (
        server(warm_python(), *serve, port=port, MLFLOW_TRACKING_URI=uri, PATH=path),
        ThreadPoolExecutor(8) as clients,
    ):
        alone = list(map(ask, images))
        assert len(set(alone)) > 2
        assert list(clients.map(ask, images)) == alone
        Image.fromarray(images[0]).save("first.png")
        answer = ask(base64.b64encode(Path("first.png").read_bytes()).decode(), params={"details": True})
        assert (answer["label"], answer["class_name"], answer["alert"]) == (alone[0], "abcde"[alone[0]], False)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            ask("first.png")


def copies_of_weights(store):
    """Count the weights files in a store. Hard links to one file count once."""
    return len({path.stat().st_ino for path in Path(store).glob("**/model.safetensors")})


def test_a_store_keeps_one_copy_and_its_models_follow_it(here, opened, pointed_at):
    mirror = sync_sweep(opened, Tracking(pointed_at(f"sqlite:///{here}/results/mlflow.db")))
    uris = {strategy: f"runs:/{run.info.run_id}/model" for strategy, run in runs_of(mirror).items()}
    mlflow.register_model(uris["rand"], "defended")
    assert copies_of_weights("results") == 1
    shutil.copytree("results", moved := here / "moved away")
    shutil.rmtree("results")
    _artifact_repos_cache.clear()  # MLflow remembers a run's folder for as long as a process lives
    assert copies_of_weights(moved) == 2
    assert (
        command("sync", "s", "--store", moved, "--tracking-uri", pointed_at(f"sqlite:///{moved}/mlflow.db")).code == 0
    )
    assert copies_of_weights(moved) == 1
    assert not (here / "results").exists()
    for strategy, uri in [*uris.items(), ("rand", "models:/defended/1")]:
        paths, labels = sweeps_labels(strategy, moved)
        model = mlflow.pyfunc.load_model(uri)
        assert model.predict(np.stack([np.asarray(Image.open(path)) for path in paths])).tolist() == labels
    ragged = np.empty(2, object)
    ragged[:] = Image.open(paths[0]), np.zeros((50, 70, 3), np.uint8)
    assert model.predict(ragged)[0] == labels[0]
    assert model.get_raw_model().config["defence"]["masks"] == 3
    with pytest.raises(mlflow.MlflowException, match="uint8"):
        model.predict(np.zeros((1, 32, 32, 3), np.float32))


def test_pruning_frees_a_models_weights_unless_it_is_registered(here, pointed_at):
    uri = pointed_at(f"sqlite:///{here}/results/mlflow.db")
    runs = runs_of(sync_sweep(run_here(strategies=["rand", "plain"]), Tracking(uri)))
    mlflow.register_model(f"runs:/{runs['rand'].info.run_id}/model", "defended")
    run_here(strategies=["pretrained"])
    assert "registered models still hold" in command("prune", "--yes").text
    assert copies_of_weights("results") == 1
    assert mlflow.pyfunc.load_model("models:/defended/1").predict(np.zeros((1, 8, 8, 3), np.uint8)).shape == (1,)
    with pytest.raises(masksweep.InputError, match="pruned"):
        mlflow.pyfunc.load_model(f"runs:/{runs['plain'].info.run_id}/model")


def test_a_finer_certificate_replaces_the_model_and_nothing_else_does(here):
    found = []
    for masks in (2, 2, [2, 3]):
        mirror = sync_sweep(run_here(models=[CNN], evaluations=[{"kind": "certify", "masks": masks}]), Tracking())
        found += mirror.client.search_logged_models([mirror.experiment])
    assert [model.params["masks"] for model in found] == ["2", "2", "3"]
    assert found[0].model_id == found[1].model_id


def test_a_model_with_an_earlier_sweeps_weights_follows_the_store(here, pointed_at):
    run_here(name="first", models=[CNN])
    child = run_here(models=[{"name": "again", "weights": {"sweep": "first"}}], strategies=["pretrained"])
    sync_sweep(child, Tracking())
    os.rename("results", moved := here / "moved")
    _artifact_repos_cache.clear()
    assert command("sync", "s", "--store", moved).code == 0
    pointed_at(f"sqlite:///{moved}/mlflow.db")
    (logged,) = mlflow.search_logged_models(["1"], output_format="list")
    ours = mlflow.pyfunc.load_model(logged.model_uri).get_raw_model().model.state_dict()
    for name in ("first", "s"):
        assert all(
            ours[key].equal(value)
            for key, value in masksweep.load_model(name, store=str(moved)).model.state_dict().items()
        )
