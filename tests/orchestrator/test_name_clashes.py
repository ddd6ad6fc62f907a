"""A plug-in that takes one of our names gets one clear error, before anything runs."""

import pytest

from tests.helpers import command, write_sweep

PLUG_IN = """
import masksweep

@masksweep.register
class Mine(masksweep.{base}):
    kind = "{kind}"
    {setting}
"""


@pytest.mark.parametrize(
    ("base", "kind", "setting", "message"),
    [
        ("Occlusion", "smooth", "", "'smooth' is a built-in evaluation"),
        ("Occlusion", "certify", "", "'certify' is a built-in evaluation"),
        ("Strategy", "cutout", "", "'cutout' is a built-in strategy"),
        (
            "Occlusion",
            "mine",
            "threshold: str = 'high'",
            "'threshold' of Mine clashes with the result column 'threshold'",
        ),
        ("Occlusion", "mine", "split: float = 0.5", "'split' of Mine clashes with the result column 'split'"),
        ("Occlusion", "mine", "status: str = 'a'", "'status' of Mine clashes with the result column 'status'"),
        ("Occlusion", "mine", "patch_area: str = 'a'", "clashes with the result column 'patch_area'"),
        ("Strategy", "mine", "holes: str = 'a'", "'holes' of Mine clashes with the result column 'train_holes'"),
    ],
)
def test_a_clash_is_refused(here, base, kind, setting, message):
    (here / "p.py").write_text(PLUG_IN.format(base=base, kind=kind, setting=setting))
    refused = command("plan", write_sweep(plugins=["p.py"]))
    assert refused.code == 2
    assert message in " ".join(refused.text.split())


@pytest.mark.parametrize("setting", ["threshold: float = 0.5", "rotate: int = 90"])
def test_a_setting_whose_values_fit_shares_our_column(here, setting):
    (here / "p.py").write_text(PLUG_IN.format(base="Occlusion", kind="mine", setting=setting))
    assert command("plan", write_sweep(plugins=["p.py"])).code == 0
