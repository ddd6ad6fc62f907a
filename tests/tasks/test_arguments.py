"""Tests of which forms of images and labels the Python API accepts, and how it refuses the others."""

import numpy as np
import pytest
import torch

import masksweep
from tests import inputs

BATCH = torch.tensor(np.stack([inputs.pixels(k) for k in range(3)])).permute(0, 3, 1, 2) / 127.5 - 1
TRUTH = torch.arange(3)
READ = {
    "NumPy arrays": (BATCH.numpy().astype(np.float64), TRUTH.numpy()),
    "whole floats": (BATCH, TRUTH.float()),
    "a loader": (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(BATCH, TRUTH), batch_size=2),),
}
REFUSED = {
    "fractional labels": ((BATCH, [0.9, 1.2, 2.0]), "whole class numbers, and 0.9 is not"),
    "a NaN for a label": ((BATCH, torch.tensor([0, 1, torch.nan])), "whole class numbers, and nan is not"),
    "names for labels": ((BATCH, inputs.NAMES), "class numbers, not"),
    "one-hot labels": ((BATCH, torch.eye(3)), "Give one class number per image"),
    "labels beside a loader": (([(BATCH, TRUTH)], TRUTH.flip(0)), "pairs without labels"),
    "a list of images": ((list(BATCH), TRUTH), "torch.stack"),
    "dictionaries": (([{"pixel_values": BATCH, "labels": TRUTH}],), r"\(images, labels\) pairs, but a batch is a dict"),
    "batches with paths": (([(BATCH, TRUTH, inputs.NAMES)],), "pairs, but a batch is 3 values"),
    "channels last": ((BATCH.permute(0, 2, 3, 1), TRUTH), r"order of the axes must be \[N, C, H, W\]"),
    "bytes": ((np.zeros((3, 3, 32, 32), np.uint8), TRUTH), "float tensor"),
}


@pytest.mark.parametrize("form", READ)
def test_a_form_that_is_read(form):
    rows = masksweep.certify(inputs.reader(), *READ[form], patch="5px", masks=2)
    assert rows["label"].tolist() == rows["undefended"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", REFUSED)
def test_a_form_that_is_refused(form):
    arguments, message = REFUSED[form]
    with pytest.raises(masksweep.InputError, match=message):
        masksweep.certify(inputs.reader(), *arguments, patch="5px", masks=2)


def test_a_masker_refuses_fractional_labels():
    with pytest.raises(masksweep.InputError, match="whole class numbers"):
        masksweep.Masker(inputs.reader(), "rand_3x3", patch="5px")(BATCH, torch.tensor([0.5, 1, 2]))
