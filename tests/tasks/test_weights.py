"""Checkpoints in other people's wrappers, heads and their names, and weights from the Hub or a URL."""

import argparse
import http.server
import json
import sys
import threading
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

import masksweep
from orchestrator.sweep.document import Document, shipped_sweeps
from orchestrator.sweep.grid import expand
from tasks.core.errors import InputError
from tasks.core.sizes import size_of
from tasks.models.backends.timm_models import look_up_in_timm
from tasks.models.inspection import inspect_model
from tasks.models.model import Architecture, Model
from tests.helpers import CNN, command, lively, plan_of, run_here, write_folders
from tests.inputs import SYNSETS, prefixed, with_names

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def load(**settings):
    return inspect_model(Model(**{"arch": "test_resnet", "weights": "w.pth"} | settings), Path.cwd())


def shipped_models():
    models = [cell.model.settings for name in shipped_sweeps() for cell in expand(Document.read(name)).cells]
    named = [model for model in models if "/" not in model.arch]  # the one repository is tested with its own weights
    return {model.arch.partition(".")[0]: model for model in named} | {"vgg11": Model(arch="vgg11")}


def test_every_shipped_architecture_takes_a_weights_file(here, monkeypatch):
    """The models have their full size. Each tensor is one number, repeated, so that the files stay small."""
    # The trial forward pass would take half the time, and the test that plans each shipped sweep runs it anyway.
    monkeypatch.setattr("tasks.models.inspection._check_runs", lambda skeleton, architecture: None)
    for name, model in shipped_models().items():
        arch, config = look_up_in_timm(model.arch)
        size = size_of(model.image_size) if model.image_size else config["input_size"][1:]
        skeleton = Architecture(arch, model.args, size).skeleton(1000)
        state = {key: torch.ones((), dtype=t.dtype).expand(t.shape) for key, t in skeleton.state_dict().items()}
        torch.save({"model": state}, "w.pth")
        info = inspect_model(model.model_copy(update={"weights": "w.pth"}), here)
        assert (info.outputs, info.notes) == (1000, ()), name


def test_the_occlusion_sweeps_have_the_papers_settings():
    for name in (name for name in shipped_sweeps() if name.startswith("occlusion-") and name != "occlusion-laptop"):
        for cell in expand(Document.read(name)).cells:
            model = cell.model.settings
            assert (cell.dataset.preprocess | cell.model.preprocess)["interpolation"] == "bilinear"
            assert model.weights.endswith("jx_vit_large_p16_224-4ee7a4dc.pth") == (cell.model.name == "vit-l")
            assert not (model.use_ema and model.weights.startswith("checkpoints/"))


def lightning(state, monkeypatch):
    module = types.ModuleType(home := "pytorch_lightning.utilities.parsing")
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": home})
    for name in ("pytorch_lightning", "pytorch_lightning.utilities", home):
        monkeypatch.setitem(sys.modules, name, module)
    settings = module.AttributeDict(data=Path("/data/pets"), weights=np.ones(3), names=np.array(["a", "b"]))
    return {"state_dict": prefixed("net.", state) | {"criterion.weight": torch.ones(3)}, "hyper_parameters": settings}


def zeroed(state):
    return {key: value * 0 for key, value in state.items()}


@pytest.mark.parametrize(
    ("wrap", "settings"),
    [
        (lightning, {}),
        (lambda state, _: prefixed("1.", state) | {"0.mean": torch.ones(3) / 2, "0.std": torch.ones(3)}, {}),
        (lambda state, _: prefixed("model.", zeroed(state)) | prefixed("model_ema.module.", state), {}),
        (lambda state, _: prefixed("model.", state) | prefixed("model_ema.module.", zeroed(state)), {"use_ema": False}),
        (lambda state, _: {"model": state, "model_ema": zeroed(state)}, {"use_ema": False}),
    ],
)
def test_a_model_is_found_inside_its_wrapper(here, monkeypatch, wrap, settings):
    model = lively("test_resnet")
    torch.save(wrap(model.state_dict(), monkeypatch), "w.pth")
    assert torch.equal(load(**settings).build(10)(IMAGES), model(IMAGES))
    assert (load(use_ema=False).identity() != load().identity()) == ("EMA" in str(load().notes))


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda state: prefixed("backbone.", state) | {"classifier.weight": torch.ones(3, 10)}, "also classifier.w"),
        (lambda state: prefixed("student.", state) | prefixed("teacher.", zeroed(state)), "holds two models"),
        (lambda state: {"ema": state}, "only EMA weights"),
        (lambda state: prefixed("model_ema.", state), "only EMA weights"),
        (lambda state: {"model": state, "notes": np.array([{}])}, "cannot be loaded safely"),
        (lambda state: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda state: b"<!DOCTYPE html>", "is a web page"),
    ],
)
def test_what_cannot_be_loaded_gets_its_true_cause(here, wrap, message):
    content = wrap(lively("test_resnet").state_dict())
    Path("w.pth").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "w.pth")
    with pytest.raises(InputError, match=message):
        load(use_ema=False)


def test_preprocessing_comes_from_an_older_config_or_else_from_the_training_options(here):
    state, options = lively("test_resnet", num_classes=2).state_dict(), {"mean": [0.1], "std": None, "crop_pct": 0.7}
    Path("m").mkdir()
    torch.save({"model": state, "args": argparse.Namespace(**options, interpolation="")}, "m/pytorch_model.bin")
    before = load(weights="random").preprocess
    assert load(weights="m").preprocess == before.model_copy(update={"mean": (0.1,) * 3, "crop": 0.7})
    config = {"architecture": "test_resnet", "mean": [0.3] * 3, "input_size": [3, 48, 48], "labels": ["b", "a"]}
    Path("m/config.json").write_text(json.dumps(config))
    info = load(weights="m")
    assert (info.preprocess.mean, info.size, info.label_names) == ((0.3,) * 3, (48, 48), ("b", "a"))


def test_each_training_option_is_taken_or_left_by_itself(here):
    options = {"mean": [0.1], "std": 0.25, "interpolation": "random", "input_size": [3, 48, 48]}
    state = lively("test_resnet").state_dict()
    torch.save({"model": state, "ema_state_dict": state, "args": argparse.Namespace(**options)}, "w.pth")
    assert load().preprocess == load(weights="random").preprocess.model_copy(update={"mean": (0.1,) * 3})
    for said in ("the interpolation that", "image_size 48x48", "using the EMA weights under 'ema_state_dict'"):
        assert said in str(load().notes)


def test_a_wrapper_for_pixels_up_to_255_needs_the_preprocessing_stated(here):
    state = prefixed("1.", lively("test_resnet").state_dict())
    torch.save(state | {"0.mean": torch.full((3,), 127.5), "0.std": torch.full((3,), 51.0)}, "w.pth")
    with pytest.raises(InputError, match="not for pixels from 0 to 1"):
        plan_of(models=[CNN | {"weights": "w.pth"}])
    plan = plan_of(models=[CNN | {"weights": "w.pth", "preprocess": {"mean": 0.5, "std": 0.2}}])
    assert "preprocess.std takes the place of the checkpoint's own" in str(plan.notes)


def test_a_heads_names_come_before_any_convention(here):
    def outputs(names, classes, **more):
        data = {"name": "d", "path": write_folders(f"d{len(names)}", classes=classes), **more}
        model = with_names(here, lively("test_resnet", num_classes=len(names)), names)
        return plan_of(datasets=[data], models=[model], strategies=None).cells[0].setup.class_outputs

    from_one = sorted(map(str, range(1, 11)))
    assert outputs(from_one, from_one, class_order="numeric")[1:] == [0, 2, 3, 4, 5, 6, 7, 8, 9, 1]
    with pytest.raises(InputError, match="elsewhere than ImageNet does"):
        outputs(["goldfish", "tench", *(f"thing {n}" for n in range(998))], SYNSETS)


@pytest.mark.parametrize(
    ("names", "classes", "outputs"),
    [
        (["Sea Lion", "ANT"], ["ant", "sea_lion"], [1, 0]),
        (["Ant", "Bee"], ["ant", "bee"], None),
        (["ant", "Ant"], ["Ant", "ant"], [1, 0]),
        (["goldfish", "tench"], SYNSETS[:2], [1, 0]),
        (["LABEL_0", "LABEL_1"], ["ant", "bee"], None),
        (["ant", "bee"], ["0", "1"], None),
        (["dogs", "cats"], ["cat", "dog"], "it has no cat, dog"),
        (["bee", "cow"], ["ant", "bee"], "it has no ant"),
    ],
)
def test_a_heads_names_are_matched_or_refused(here, names, classes, outputs):
    data = {"name": "d", "path": write_folders("d", classes=classes)}
    sweep = {"models": [with_names(here, lively("test_resnet", num_classes=2), names)], "strategies": None}
    if isinstance(outputs, str):
        with pytest.raises(InputError, match=outputs):
            plan_of(datasets=[data], **sweep)
        data, outputs = data | {"class_order": "alphabetical"}, None
    assert plan_of(datasets=[data], **sweep).cells[0].setup.class_outputs == outputs


def test_only_own_classes_keeps_those_logits_under_another_id_and_for_training(here):
    torch.save((model := lively("test_resnet", num_classes=1000)).state_dict(), "w.pth")
    data = {"name": "all", "path": write_folders("d", classes=["n01443537", "n03888257"])}
    datasets = [data, data | {"name": "own", "only_own_classes": True}]
    whole, _, own, trained = plan_of(
        datasets=datasets, models=[CNN | {"weights": "w.pth"}], strategies=["pretrained", "plain"]
    ).cells
    for setup in (own.setup, trained.setup):
        torch.testing.assert_close(setup.model.build(setup.outputs)(IMAGES), model(IMAGES)[:, [1, 701]])
    assert whole.evaluations[0].id != own.evaluations[0].id


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server on loopback that answers as the Hub does. `commits` holds each one's files, and the last is main."""
    state = types.SimpleNamespace(commits={}, refusal=None, is_mirror=False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = list(state.commits)[-1] if revision == "main" else revision
            body = state.commits.get(commit, {}).get(name.partition("?")[0])
            error = state.refusal or (
                "RevisionNotFound" if commit not in state.commits else None if body else "EntryNotFound"
            )
            self.send_response(401 if state.refusal else 404 if error else 200)
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hash(body) % 10**9}"', "Content-Length": len(body or b"")}
            for key, value in (headers | ({"X-Error-Code": error} if error and not state.is_mirror else {})).items():
                self.send_header(key, value)
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        state.url = url = f"http://127.0.0.1:{web.server_port}"
        state.move_to_node = lambda name: monkeypatch.setattr(
            huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / name)
        )
        state.move_to_node("launcher")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(
            huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
        yield state
        web.shutdown()


def publish(hub, letter, sharded=False):
    model = lively("test_resnet")
    model.fc.bias.data += ord(letter)
    state, files = model.state_dict(), {"config.json": b'{"architecture": "test_resnet"}'}
    homes = {key: f"part-{n % 2}.safetensors" if sharded else "model.safetensors" for n, key in enumerate(state)}
    files |= {
        file: safetensors.torch.save({k: state[k] for k in state if homes[k] == file}) for file in {*homes.values()}
    }
    files |= {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()} if sharded else {}
    hub.commits[letter * 40] = files
    return model(IMAGES)


@pytest.mark.parametrize("sharded", [False, True])
def test_workers_get_the_revision_that_was_planned(here, hub, sharded):
    first = publish(hub, "a", sharded)
    planned = inspect_model(Model(arch="me/net"), here, download=True)
    second = publish(hub, "b", sharded)
    hub.move_to_node("worker")
    updated = inspect_model(Model(arch="me/net"), here, download=True)
    assert torch.equal(planned.build(10)(IMAGES), first)
    assert torch.equal(updated.build(10)(IMAGES), second)
    assert (
        inspect_model(Model(arch=f"me/net@{'a' * 40}"), here, download=True).digest == planned.digest != updated.digest
    )


@pytest.mark.parametrize(
    ("refusal", "arch", "message"),
    [
        ("GatedRepo", "me/net", "it is gated.*not logged in"),
        ("RepoNotFound", "me/net", "private and you are not logged in: run hf auth login"),
        (None, "me/net@v9", "no such revision"),
    ],
)
def test_the_hubs_refusal_is_explained(here, hub, refusal, arch, message):
    publish(hub, "a")
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        inspect_model(Model(arch=arch), here, download=True)


def test_a_mirrors_bare_404_means_that_the_file_is_absent(here, hub):
    logits = publish(hub, "a", sharded=True)  # so model.safetensors, which is asked for first, is not there
    hub.is_mirror = True
    assert torch.equal(inspect_model(Model(arch="me/net"), here, download=True).build(10)(IMAGES), logits)


def test_weights_from_a_signed_url_are_saved_after_it_has_expired(here, hub):
    logits = publish(hub, "a")
    run_here(
        models=[CNN | {"weights": f"{hub.url}/me/net/resolve/main/model.safetensors?sig=hunter2"}], strategies=None
    )
    hub.refusal = "Expired"
    assert command("save-model", "s.yaml", "-o", "saved").code == 0
    assert torch.equal(masksweep.load_model("saved").model(IMAGES), logits)
