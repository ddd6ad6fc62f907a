"""Every case in tests/checkpoint_inputs.py either classifies its images correctly or is refused with the cause."""

import pytest

import masksweep
from tasks.core.errors import InputError
from tests.checkpoint_inputs import CASES
from tests.helpers import plan_of, run_here

REFUSED = {
    "imagenet_devkit_numbers": "devkit's order is not a model's",
    "keras_weights": "Keras or HDF5",
    "fsdp_checkpoint_folder": r"FSDP.*dcp_to_torch_save",
    "mlflow_model_uri": r"MLflow URI.*load_model",
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(here, name):
    with pytest.raises(InputError, match=REFUSED[name]):
        plan_of(**CASES[name](here)["sweep"])


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_every_image_gets_its_label(here, name):
    case = CASES[name](here)
    run_here(**case["sweep"] | {"evaluations": [{"kind": "certify", "masks": 2}]})
    rows = masksweep.rows("s")
    assert (rows["undefended"] == rows["label"]).all()
    found = dict(zip((image.rpartition("/")[2] for image in rows["image"]), rows["label"], strict=True))
    assert found == case["labels"]


def test_a_dinov2_classifier_is_replaced_for_training(here):
    sweep = CASES["dinov2_with_a_classifier"](here)["sweep"] | {"strategies": ["plain"]}
    sweep["datasets"][0]["holdout"] = "50%"
    setup = plan_of(**sweep).cells[0].setup
    assert setup.model.build(setup.outputs).head.weight.shape == (3, 32)


def test_labels_from_one_count_a_thousand_outputs_if_that_is_stated(here):
    sweep = CASES["imagenet_devkit_numbers"](here)["sweep"]
    sweep["datasets"][0]["class_order"] = "numeric"
    assert plan_of(**sweep).cells[0].setup.class_outputs[1:4] == [0, 1, 2]
