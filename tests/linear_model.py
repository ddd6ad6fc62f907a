"""A linear classifier, for tests that need a model to learn digits in a fraction of a second."""

from pathlib import Path

SOURCE = """
from torch import nn

def make(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))
"""


def write_linear_model(folder):
    """Write the model's code beside a sweep file in this folder, and return its entry for `models:`."""
    Path(folder, "linear_digits.py").write_text(SOURCE)
    return {"name": "linear", "arch": "linear_digits:make", "weights": "random", "image_size": 16}
