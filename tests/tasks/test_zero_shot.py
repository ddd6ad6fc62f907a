"""Zero-shot classifiers, against transformers' own CLIP and SigLIP: logits, dropped tokens, ids and saved models."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import masksweep
from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tasks.core.boxes import blank
from tasks.evaluations.loaded_model import Chunk
from tasks.models.zero_shot import ZeroShot, class_words
from tasks.scoring.twins import FUSED
from tests.helpers import command, plan_of, run_here, step_ids
from tests.standin import StandIn
from tests.transformers_models import write_clip, write_odd_images

PROMPT = "a photo of a {}."
WORDS = ["ant", "sea lion", "zebra"]
each_kind = pytest.mark.parametrize("kind", ["CLIP", "Siglip"])


def sweep(prompts=PROMPT, **changes):
    model = {"name": "m", "arch": "./model", "zero_shot": prompts}
    return {
        "datasets": [{"name": "d", "path": "data"}],
        "models": [model],
        "strategies": None,
        "patch": "3px",
    } | changes


def loaded_chunk(device="cpu", **options):
    loaded = load_untrained(plan_of(**sweep(**options)).cells[0], torch.device(device))
    return Chunk(loaded, loaded.images.decode(np.arange(6)))


@torch.no_grad()
def own_outputs(model, processor, tokenizer, images, prompt=PROMPT):
    padding = {"padding": "max_length", "max_length": 16} if model.config.model_type == "siglip" else {"padding": True}
    texts = tokenizer([prompt.format(word) for word in WORDS], return_tensors="pt", **padding)
    return model(**texts, **processor(images, return_tensors="pt"))


@each_kind
def test_logits_are_the_models_own_and_several_prompts_are_averaged(here, kind):
    parts, images = write_clip(kind), write_odd_images()
    chunk = loaded_chunk()
    photo, sketch = own_outputs(*parts, images), own_outputs(*parts, images, "a sketch of {}")
    torch.testing.assert_close(chunk.loaded.scorer().logits(chunk.images), photo.logits_per_image, atol=1e-3, rtol=0)
    assert chunk.labels.tolist() == [0, 0, 1, 1, 2, 2]

    cosines = photo.image_embeds @ F.normalize(photo.text_embeds + sketch.text_embeds, dim=1).T
    expected = parts[0].logit_scale.exp() * cosines + getattr(parts[0], "logit_bias", 0)
    both = loaded_chunk(prompts=[PROMPT, "a sketch of {}"])
    torch.testing.assert_close(both.loaded.model(both.images), expected, atol=1e-3, rtol=0)


@each_kind
def test_dropped_tokens_are_those_that_transformers_layers_never_get(here, kind):
    model, _, tokenizer = write_clip(kind)
    images = write_odd_images()
    chunk = loaded_chunk()
    boxes = np.array([[[0, 0, 16, 20], [24, 24, 32, 32]]] * 6)
    scorer = chunk.loaded.scorer("drop")
    ours = scorer.logits(chunk.images, boxes)
    assert FUSED in scorer.fast_paths()

    kept = [token for token in range(16) if token not in (0, 1, 4, 5, 15)]
    kept = [0, *np.add(kept, 1)] if kind == "CLIP" else kept
    model.vision_model.embeddings.register_forward_hook(lambda _, inputs, tokens: tokens[:, kept])
    masked = {"pixel_values": blank(chunk.images, torch.from_numpy(boxes), 0.0)}
    expected = own_outputs(model, lambda *args, **kwargs: masked, tokenizer, images).logits_per_image
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    with StandIn() as card:
        on_card = loaded_chunk(card.device)
        torch.testing.assert_close(on_card.loaded.scorer("drop").logits(on_card.images, boxes).cpu(), ours)


@pytest.mark.heavy
@each_kind
def test_it_is_certified_attacked_fine_tuned_and_saved_without_its_text_tower(here, monkeypatch, kind):
    write_clip(kind)
    images = write_odd_images(splits=("train", "test"))
    monkeypatch.setenv("MASKSWEEP_CACHE", str(here / "cache"))
    runs = []
    monkeypatch.setattr(ZeroShot, "_computed", lambda *args, real=ZeroShot._computed: runs.append(1) or real(*args))
    evaluations = [{"kind": "certify", "masks": 4, "fill": ["mean", "drop"]}, {"kind": "patch_drop", "drop": 0.5}]
    evaluations += [{"kind": "attack", "defence": "none", "steps": 2, "starts": 2}]
    opened = run_here(**sweep(strategies=["pretrained", "rand_6x6"], evaluations=evaluations, train={"lr": 1e-5}))
    assert [state.status for state in opened.states] == ["done"] * 2
    assert not any(step.not_applicable for state in opened.states for step in state.record.evaluations)
    for cell in ("pretrained", "rand_6x6"):
        assert command("save-model", "s", "--cell", cell, "--evaluation", "certify,fill=drop", "-o", cell).code == 0
    assert runs == [1]

    shutil.rmtree("model")
    shutil.rmtree("cache")
    given, tuned = (safetensors.torch.load_file(f"{cell}/model.safetensors") for cell in ("pretrained", "rand_6x6"))
    assert not any("text" in key for key in given)
    assert 0 < (given["head.weight"] - tuned["head.weight"]).abs().max() < 0.01
    assert str(here) not in Path("pretrained/config.json").read_text()
    saved = masksweep.load_model("pretrained")
    rows = masksweep.rows("s", "certify").query("strategy == 'pretrained' and fill == 'drop'")
    assert saved.defended(torch.stack(list(map(saved.transform, images)))).tolist() == rows["defended"].tolist()
    assert plan_of(**sweep(models=["./pretrained"])).cells[0].setup.outputs == 3
    state = write_clip(kind)[0].state_dict()
    torch.save({key: value for key, value in state.items() if "text" not in key}, "vision.pth")
    for weights in ("vision.pth", {"sweep": "s", "cell": "rand_6x6"}):
        model = {"name": "m", "arch": "./model", "zero_shot": PROMPT, "weights": weights}
        with pytest.raises(masksweep.InputError, match="Remove zero_shot"):
            plan_of(**sweep(models=[model], file="next.yaml"))


def test_prompts_and_names_enter_the_id(here):
    write_clip("Siglip")
    write_odd_images()
    ids = [step_ids(plan_of(**sweep(prompts))) for prompts in (PROMPT, [PROMPT], "a sketch of {}")]
    assert ids[0] == ids[1] != ids[2]
    (cell,) = plan_of(**sweep()).cells
    Path("data/zebra").rename("data/zebu")
    assert plan_of(**sweep()).cells[0].setup.model.identity() != cell.setup.model.identity()


@pytest.mark.parametrize(
    ("file", "old", "new"), [("tokenizer.json", '"zebra"', '"zebu"'), ("config.json", "1e-05", "0.01")]
)
def test_a_head_is_never_made_from_another_tokenizer_or_config_than_its_id_holds(here, monkeypatch, file, old, new):
    write_clip("CLIP")
    write_odd_images()
    monkeypatch.setenv("MASKSWEEP_CACHE", str(here / "cache"))
    before = plan_of(**sweep()).cells[0].setup.model
    Path("model", file).write_text(Path("model", file).read_text().replace(old, new, 1))
    after = plan_of(**sweep()).cells[0].setup.model
    assert after.identity() != before.identity()
    with pytest.raises(masksweep.InputError, match="has changed since planning"):
        before.build(3)


def test_class_names_become_words():
    assert class_words(["n01440764", "sea_lion", "7"]) == ("tench", "sea lion", "7")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"datasets": ["digits"]}, "only numbers"),
        ({"prompts": "a photo"}, "with {} for the class's name"),
        ({"prompts": []}, "with {} for the class's name"),
        ({"models": ["./model"]}, "unless you add zero_shot"),
        ({"models": [{"name": "./model", "zero_shot": PROMPT, "weights": "random"}]}, "needs a pretrained CLIP"),
        ({"models": [{"name": "test_resnet", "zero_shot": PROMPT}]}, "needs a pretrained CLIP"),
        ({}, "no tokenizer"),
    ],
)
def test_mistakes_are_refused(here, changes, message):
    write_clip("CLIP")
    write_odd_images()
    if not changes:
        Path("model/tokenizer.json").unlink()
    with pytest.raises(masksweep.InputError, match=message):
        plan_of(**sweep(**changes))


@pytest.mark.heavy
def test_mlflow_serves_it(here):
    write_clip("Siglip")
    images = write_odd_images()
    mirror = sync_sweep(run_here(**sweep()), Tracking())
    (logged,) = mirror.client.search_logged_models([run.experiment_id for run in mirror.client.search_experiments()])
    served = mlflow.pyfunc.load_model(logged.artifact_location)
    answers = [served.predict(np.asarray(image)[None]).item() for image in images]
    assert answers == masksweep.rows("s")["defended"].tolist()
