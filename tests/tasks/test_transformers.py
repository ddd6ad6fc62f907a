"""transformers' classifiers in sweeps, against transformers itself and PEFT: logits, training, saving and mistakes."""

import json
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import masksweep
from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tasks.core.boxes import blank
from tasks.data.preprocess import Preprocess
from tasks.defences.mask_sets import covering_set
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.tally import run_chunk
from tasks.models.image_processors import describe_processor
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import REUSE
from tasks.scoring.twins import FUSED
from tasks.training.optimiser import parameter_groups
from tests.helpers import command, environment, plan_of, run_here, step_ids, write_sweep
from tests.standin import StandIn
from tests.transformers_models import FAMILIES, NAMES, edit_json, write_classifier, write_odd_images

SWEEP = {"datasets": [{"name": "d", "path": "data"}], "models": ["./model"], "strategies": None, "patch": "3px"}
REUSING = ("resnet", "convnext", "convnextv2", "regnet")


def loaded_chunk(device="cpu", **changes):
    loaded = load_untrained(plan_of(**SWEEP | changes).cells[0], torch.device(device))
    return Chunk(loaded, loaded.images.decode(np.arange(6)))


def own_logits(model, processor, images):
    with torch.no_grad():
        return model(**processor(images, return_tensors="pt")).logits


def assert_same_logits(expected, **changes):
    chunk = loaded_chunk(**changes)
    torch.testing.assert_close(chunk.loaded.scorer().logits(chunk.images), expected, atol=2e-4, rtol=0)
    return chunk


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_its_own_logits_from_files_and_under_masks_by_its_fast_paths(here, family):
    model, processor = write_classifier(family)
    chunk = assert_same_logits(own_logits(model, processor, write_odd_images()))
    assert [NAMES[label] for label in chunk.labels[::2]] == sorted(NAMES)

    chunk.loaded.techniques = Techniques(reuse=True)
    scorer, boxes = chunk.loaded.scorer("black"), covering_set(chunk.size, (3, 3), 3).boxes
    first, second = np.array([[0, 4, 8, 0, 4], [0, 4, 8, 8, 5]])
    for group in scorer.groups(chunk.images[:1], boxes):
        ours = torch.cat([group.score(np.zeros(5, int)[part], first[part], second[part]) for part in np.s_[:3, 3:]])
    views = blank(chunk.images[[0] * 5], torch.from_numpy(boxes[np.stack([first, second], axis=1)]), scorer.fill)
    torch.testing.assert_close(ours, model(views).logits, atol=2e-5, rtol=1e-4)
    assert FUSED in scorer.fast_paths()
    assert (REUSE in scorer.fast_paths()) == (family in REUSING)
    assert not scorer.dropped


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 384}}),  # squashes from this size on
        ("Levit", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"size": {"height": 60, "width": 60}, "rescale_offset": True}),
        ("Beit", {"size": {"height": 40, "width": 64}, "do_center_crop": False, "resample": 1}),
        ("ViT", {"do_rescale": False, "do_normalize": False, "resample": 0}),
    ],
)
def test_a_processors_own_quirks_are_followed(here, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    described = describe_processor(json.loads(processor.to_json_string()), {"model_type": "vit"}, "it")
    preprocess, images = Preprocess.from_timm(described), write_odd_images()
    ours = preprocess.normalise(torch.stack(list(map(preprocess.transform(described["input_size"][1:]), images))))
    steps = (ours - processor(images, return_tensors="pt")["pixel_values"]).abs() * 255 * min(preprocess.std)
    assert steps.mean() < 0.3


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["resnet", "swin", "vit", "dinov2", "mobilevit"])
def test_a_trained_model_is_attacked_saved_and_loaded_by_transformers_alone(here, family):
    write_classifier(family, id2label={0: "other", 1: "classes"})
    images = write_odd_images(splits=("train", "test"))
    evaluations = [{"kind": "certify", "masks": 2}, {"kind": "attack", "defence": "none", "steps": 2, "starts": 2}]
    evaluations += [{"kind": "certify", "masks": 3, "fill": "drop"}, {"kind": "feature_drop", "drop": 0.5, "site": 1}]
    train = {"epochs": 2, "unmasked_epochs": 1, "batch_size": 3, "layer_decay": 0.9, "ema": 0.1}
    (state,) = run_here(**SWEEP | {"strategies": ["greedy_3x3"]}, train=train, evaluations=evaluations).states
    assert state.status == "done", state.cause
    reasons = [step.not_applicable for step in state.record.evaluations if step.not_applicable]
    assert len(reasons) == (0 if family in ("vit", "dinov2") else 2)

    folder = "saved/transformers" if family in ("vit", "dinov2") else "saved"
    assert f"from_pretrained('{folder}')" in command("save-model", "s", "-o", "saved").text
    saved = masksweep.load_model("saved")
    inputs = torch.stack([saved.transform(image) for image in images])
    assert saved.model(inputs).argmax(1).tolist() == masksweep.rows("s", "attack")["undefended"].tolist()
    model, report = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert type(model).__name__ == f"{FAMILIES[family][0]}ForImageClassification"
    torch.testing.assert_close(model(inputs).logits, saved.model(inputs), atol=1e-5, rtol=1e-4)
    answers = transformers.pipeline("image-classification", folder, device="cpu")(images, top_k=1)
    scores, labels = saved.model(inputs).softmax(1).max(1)
    if family != "dinov2":  # timm places its crop up to a pixel away
        assert [answer["label"] for (answer,) in answers] == [sorted(NAMES)[label] for label in labels]
        assert [answer["score"] for (answer,) in answers] == pytest.approx(scores.tolist(), abs=0.01)

    # It is a model for the next sweep, and so is what transformers makes of it.
    write_odd_images("fresh", splits=("a", "b", "c"))
    data = {"datasets": [{"name": "d", "path": "fresh/c"}], "file": "next.yaml"}
    model.config.id2label = dict(enumerate(NAMES))
    model.save_pretrained("again")
    transformers.AutoImageProcessor.from_pretrained(folder).save_pretrained("again")
    for source in ("./saved", {"name": "child", "weights": {"sweep": "s"}}, "./again"):
        chunk = loaded_chunk(models=[source], **data)
        torch.testing.assert_close(chunk.loaded.model(inputs), saved.model(inputs), atol=1e-5, rtol=1e-4)
    assert chunk.labels.tolist() == [1, 1, 2, 2, 0, 0]
    with pytest.raises(masksweep.InputError, match="no certificate is known to hold"):
        masksweep.load_model("again")


@pytest.mark.heavy
def test_mlflow_serves_it_and_names_transformers_as_a_requirement(here):
    write_classifier("convnext")
    images = write_odd_images()
    mirror = sync_sweep(run_here(**SWEEP), Tracking())
    (logged,) = mirror.client.search_logged_models([run.experiment_id for run in mirror.client.search_experiments()])
    served = mlflow.pyfunc.load_model(logged.artifact_location)
    assert [served.predict(np.asarray(image)[None]).item() for image in images] == masksweep.rows("s")[
        "defended"
    ].tolist()
    assert "transformers==" in next(here.glob("results/**/requirements.txt")).read_text()


@pytest.mark.parametrize("family", ["resnet", "beit"])
def test_it_runs_on_the_stand_in_accelerator(here, family):
    write_classifier(family)
    write_odd_images()
    evaluation = plan_of(**SWEEP).cells[0].evaluations[0].evaluation
    expected = run_chunk(evaluation, loaded_chunk(), {}).rows
    with StandIn() as card:
        assert run_chunk(evaluation, loaded_chunk(card.device), {}).rows.equals(expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("vit", {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"v_proj": 3}, "bias": "all"}),
        ("swin", {"target_modules": "all-linear", "use_rslora": True, "lora_bias": False}),
        ("resnet", {"target_modules": ["convolution"], "use_dora": True, "bias": "none"}),
        ("dinov2", {"target_modules": ["fc1"], "use_dora": True}),
    ],
)
def test_a_lora_adapter_gives_pefts_own_logits(here, family, options):
    _, processor = write_classifier(family, id2label={0: "other", 1: "classes"})
    base = transformers.AutoModelForImageClassification.from_pretrained(
        "model", id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True
    )
    config = peft.LoraConfig(r=2, lora_alpha=5, modules_to_save=["classifier"], **options)
    adapted = peft.get_peft_model(base, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter")
    expected = own_logits(adapted, processor, write_odd_images())
    for model in ("./adapter", {"name": "both", "arch": "./model", "weights": "adapter"}):
        assert_same_logits(expected, models=[model])

    run_here(**SWEEP | {"models": ["./adapter"]})
    chunk = loaded_chunk(models=["./adapter"])
    torch.testing.assert_close(masksweep.load_model("s").model(chunk.images), chunk.loaded.model(chunk.images))
    before = step_ids(plan_of(**SWEEP | {"models": ["./adapter"]}))
    edit_json("adapter/adapter_config.json", lora_alpha=6)
    assert step_ids(plan_of(**SWEEP | {"models": ["./adapter"]})) != before
    for changes, message in (
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": True, "base_model_name_or_path": "/gone"}, "base model"),
        ({"alpha_pattern": {"(": 1}}, "damaged"),
        ({"alpha_pattern": {}, "lora_alpha": None}, "damaged"),
        ({"peft_type": "IA3"}, "not LoRA"),
    ):
        edit_json("adapter/adapter_config.json", **changes)
        with pytest.raises(masksweep.InputError, match=message):
            plan_of(**SWEEP | {"models": ["./adapter"]})


@pytest.mark.parametrize(("family", "kind"), [("beit", "ForMaskedImageModeling"), ("deit", "Model")])
def test_an_adapter_brings_the_head_for_a_pretrained_backbone(here, family, kind):
    _, processor = write_classifier(family, kind=kind)
    base = transformers.AutoModelForImageClassification.from_pretrained("model")
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained("adapter")
    chunk = assert_same_logits(own_logits(adapted, processor, write_odd_images()), models=["./adapter"])
    assert "class names are its base model's" in chunk.loaded.setup.model.notes[0]


@pytest.mark.parametrize("family", ["convnext", "vit"])
def test_the_class_names_and_processor_beside_the_weights_come_before_those_of_arch(here, family):
    write_classifier(family)
    model, processor = write_classifier(family, "tuned", id2label=dict(enumerate(sorted(NAMES))))
    processor.image_mean = [0.1, 0.2, 0.3]
    Path("tuned/preprocessor_config.json").unlink()
    Path("tuned/processor_config.json").write_text(f'{{"image_processor": {processor.to_json_string()}}}')
    expected = own_logits(model, processor, write_odd_images())
    chunk = assert_same_logits(expected, models=[{"name": "m", "arch": "./model", "weights": "tuned"}])
    assert chunk.labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("model", "note"),
    [
        ({"image_size": 48}, "interpolate_pos_encoding=True"),
        ({"preprocess": {"interpolation": "box"}}, "No image proc"),
    ],
)
def test_saving_says_what_transformers_cannot_do_by_itself(here, model, note):
    write_classifier("deit")
    write_odd_images()
    run_here(**SWEEP | {"models": [{"name": "./model"} | model]})
    assert note in command("save-model", "s", "-o", "saved").text


def test_other_forms_of_its_weights_are_read(here):
    model, processor = write_classifier("swin")
    images = write_odd_images()
    expected = own_logits(model, processor, images)
    torch.save({"state_dict": {f"model.{key}": value for key, value in model.state_dict().items()}}, "lightning.ckpt")
    assert_same_logits(expected, models=[{"name": "m", "arch": "./model", "weights": "lightning.ckpt"}])
    Path("model/model.safetensors").unlink()
    model.bfloat16().save_pretrained("model", max_shard_size="5KB")
    assert_same_logits(own_logits(model.float(), processor, images))

    model, processor = write_classifier("deit", "distilled", "ForImageClassificationWithTeacher")
    assert_same_logits(own_logits(model, processor, images), models=["./distilled"])


@pytest.mark.parametrize(("family", "kind"), [("beit", "ForMaskedImageModeling"), ("resnet", "Model")])
def test_a_pretrained_backbone_gets_a_head_for_training(here, family, kind):
    backbone, _ = write_classifier(family, kind=kind)
    write_odd_images(splits=("train", "test"))
    with pytest.raises(masksweep.InputError, match="no head"):
        plan_of(**SWEEP)
    setup = plan_of(**SWEEP | {"strategies": ["plain"]}, train={"freeze": "backbone"}).cells[0].setup
    model = setup.model.build(setup.outputs)
    ours = model.wrapped.base_model.state_dict()
    for key, value in backbone.base_model.state_dict().items():
        assert torch.equal(ours[key], value)
    rates = [group["lr"] for group in parameter_groups(model, 1.0, 0.5)]
    assert sorted(set(rates)) == [0.5**power for power in range(len(set(rates)))][::-1]
    assert len(set(rates)) == (4 if family == "beit" else 5)


def test_a_grey_model_gives_its_own_logits(here):
    model, _ = write_classifier("resnet", num_channels=1)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}, image_mean=[0.3], image_std=[0.2])
    processor.save_pretrained("model")
    images = [image.convert("L") for image in write_odd_images()]
    for image, file in zip(images, sorted(Path("data").glob("*/*")), strict=True):
        image.save(file)
    assert_same_logits(own_logits(model, processor, images))


def test_a_repositorys_own_code_never_runs(here):
    model, processor = write_classifier("resnet")
    Path("model/theirs.py").write_text("open('ran', 'w')")
    auto_map = dict.fromkeys(("AutoConfig", "AutoModelForImageClassification", "AutoImageProcessor"), "theirs.Class")
    edit_json("model/config.json", auto_map=auto_map, _attn_implementation="someone/kernel")
    edit_json("model/preprocessor_config.json", auto_map=auto_map)
    assert_same_logits(own_logits(model, processor, write_odd_images()))
    edit_json("model/config.json", model_type="theirs")
    with pytest.raises(masksweep.InputError, match="never runs"):
        plan_of(**SWEEP)
    assert not Path("ran").exists()


def without_a_layer():
    state = safetensors.torch.load_file("model/model.safetensors")
    del state[next(key for key in state if "convolution" in key)]
    safetensors.torch.save_file(state, "model/model.safetensors")


@pytest.mark.parametrize(
    ("damage", "model", "message"),
    [
        (Path("model/preprocessor_config.json").unlink, {}, "no preprocessor_config.json.*Give preprocess"),
        (lambda: edit_json("model/preprocessor_config.json", do_resize=False), {}, "images of one size"),
        (lambda: edit_json("model/preprocessor_config.json", size={"x": 1}), {}, "image processor of .* fails"),
        (lambda: edit_json("model/config.json", model_type="bert"), {}, "no image classifier"),
        (lambda: edit_json("model/config.json", quantization_config={"bits": 4}), {}, "quantised"),
        (lambda: edit_json("model/config.json", layer_type="odd"), {}, "not as transformers writes"),
        (without_a_layer, {}, "lacks resnet"),
        (lambda: None, {"args": {"depths": [1, 1]}}, "no place in the model"),
        (lambda: None, {"args": {"embedding_size": 4}}, "another shape"),
        (lambda: None, {"args": {"depth": 1}}, "Did you mean 'depths'"),
        (lambda: None, {"windows": "2x2"}, "only a plain timm ViT"),
        (lambda: None, {"zero_shot": "a {}"}, "needs a CLIP or SigLIP"),
    ],
)
def test_mistakes_are_refused(here, damage, model, message):
    write_classifier("resnet")
    write_odd_images()
    damage()
    with pytest.raises(masksweep.InputError, match=message):
        plan_of(**SWEEP | {"models": [{"name": "./model"} | model]})


@pytest.mark.heavy
def test_only_such_a_model_imports_transformers_and_its_absence_gives_the_command(here):
    write_classifier("resnet")
    write_classifier("vit", "vit")
    write_odd_images()
    write_sweep(file="others.yaml", **SWEEP | {"models": ["./vit", {"name": "test_resnet", "weights": "random"}]})
    write_sweep(**SWEEP)
    script = """
import sys
from tests.helpers import command
assert command("plan", "others.yaml").code == 0 and "transformers" not in sys.modules
sys.modules["transformers"] = None
print(command("plan", "s.yaml"))
"""
    ran = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert "code=2" in ran.stdout, ran.stderr
    assert ".[transformers]" in ran.stdout
