"""What a report's figures show, read back from the drawn figures."""

import colorsys
import re

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

import masksweep
from orchestrator.report.charts import Trace, line_chart
from orchestrator.report.contents import build_sections
from orchestrator.report.costs import training_passes
from orchestrator.report.plots import MOST_NAMES, MOST_PANELS, chart_plots
from tasks.core.registry import STRATEGIES
from tasks.evaluations.misses import MISSES_FILE, read_misses
from tests.helpers import CNN, command, run_here, write_folders
from tests.linear_model import write_linear_model

RATES = (0.003, 0.01)
PATCHES = (1, 2)
IMAGES = 128


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    return run_here(
        folder,
        datasets=[{"name": "digits", "limit": {"train": IMAGES, "eval": 20}}],
        models=[write_linear_model(folder)],
        strategies=["plain", "rand"],
        train={"unmasked_epochs": 2, "epochs": 3, "batch_size": 32, "optimizer": "adamw", "lr": RATES},
        evaluations=[{"kind": "certify", "masks": [2, 3], "patch": [f"{side}px" for side in PATCHES]}],
    )


@pytest.fixture(scope="module")
def plots(grid):
    return {plot.name: plot for section in build_sections({"s": grid}, True) for plot in section.plots}


def legend(figure):
    (found,) = figure.legends
    return dict(zip((text.get_text() for text in found.get_texts()), found.legend_handles, strict=True))


def test_certified_accuracy_is_a_curve_against_each_numeric_setting(grid, plots):
    results = masksweep.results("s", store=str(grid.store)).query("metric == 'certified_accuracy'")
    values = 100 * results.set_index(["masks", "strategy", "train_lr", "patch_h"])["value"]
    figure = plots["certify-certified-accuracy-by-patch"].draw()
    assert [axis.get_title() for axis in figure.axes] == ["2\u00d72 masks", "3\u00d73 masks"]
    assert values.nunique() > 3
    for masks, axis in zip((2, 3), figure.axes, strict=True):
        assert [line.get_xydata().tolist() for line in axis.lines] == [
            [[patch, values[masks, strategy, lr, patch]] for patch in PATCHES]
            for strategy in ("plain", "rand")
            for lr in RATES
        ]
    assert len({axis.get_ylim() for axis in figure.axes}) == 1
    assert {"certify-certified-accuracy-by-masks", "certify-certified-accuracy-by-train-lr"} <= plots.keys()


def test_a_strategy_keeps_its_hue_and_curves_mark_where_masking_starts(plots):
    hues = {"plain": set(), "rand": set()}
    for name in ("certify-certified-accuracy-by-train-lr", "certify-passes", "curves-digits-linear"):
        for label, handle in legend(figure := plots[name].draw()).items():
            hue = round(colorsys.rgb_to_hls(*to_rgb(handle.get_color()))[0], 3)
            hues.get(label.split()[0], set()).add(hue)
    assert len(hues["plain"]) == len(hues["rand"]) == 1
    assert hues["plain"] != hues["rand"]
    assert "masking starts" in legend(figure)
    assert figure.axes[0].lines[-1].get_xdata()[0] == 2


def test_each_certificate_has_a_map_of_its_failures(plots):
    assert {f"failures-{side}px-{masks}x{masks}" for side in PATCHES for masks in (2, 3)} <= plots.keys()


def test_a_trainings_passes_are_three_for_each_view_trained_on(grid):
    plain, rand = (training_passes(grid.store, grid.states[number].training) for number in (0, 2))
    assert (plain, rand) == (3 * IMAGES * 5, 3 * IMAGES * (2 + 3 * STRATEGIES.find("rand").views))


def test_a_kept_miss_has_masks_that_do_fool_the_model(here):
    write_folders("d", each=6)
    opened = run_here(datasets=[{"name": "d", "path": "d"}], models=[CNN], train={"epochs": 4, "batch_size": 4})
    (state,), saved = opened.states, masksweep.load_model("s")
    misses = read_misses(opened.store.read(state.manifests[state.record.evaluations[0].id], MISSES_FILE))
    rows = masksweep.rows("s").set_index("image")
    assert misses
    assert not rows["certified"][[miss.image for miss in misses]].any()
    for miss in misses:
        image = saved.transform(Image.open(f"d/val/{miss.image}"))
        for top, left, bottom, right in np.rint(np.multiply(miss.boxes, 32)).astype(int):
            image[:, top:bottom, left:right] = 0
        assert saved.model(image[None]).argmax() == miss.prediction != rows["label"][miss.image]
        assert rows["class_name"][miss.image] == miss.image.split("/")[0]


def test_a_gallery_counts_the_images_that_only_one_certifies(grid, plots):
    gallery = plots["gallery-digits-linear-1px-3x3"]
    rows = masksweep.rows("s", store=str(grid.store)).query("patch_h == 1 and masks == 3")
    certified = rows.pivot(index="image", columns=["strategy", "train_lr"], values="certified")
    name = r"(\w+), learning rate (\S+)"
    claims = re.findall(rf"{name} certifies (\d+) images? that {name} does not", gallery.caption)
    assert len(claims) == 2
    assert gallery.draw().axes[0].images
    for one, its_rate, count, other, others_rate in claims:
        assert (certified[one, float(its_rate)] & ~certified[other, float(others_rate)]).sum() == int(count)


def test_a_chart_of_hundreds_of_lines_keeps_each_hues_best_and_says_so():
    traces = [Trace(f"line {n}", n % 3, [0, 1], [n, n]) for n in range(300)]
    panels = {f"panel {n}": traces for n in range(MOST_PANELS + 1)}
    first, _ = chart_plots("name", "Caption.", panels, lambda page: line_chart(page, "x", "y"))
    figure = first.draw()
    assert set(legend(figure)) == {f"line {n}" for n in range(300 - MOST_NAMES, 300)}
    assert figure.get_figheight() < 8
    assert "12 of 300 configurations" in first.left_out


def test_a_report_draws_as_many_figures_as_asked_and_names_the_rest(grid, here, monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.background.BackgroundMirror.finish", lambda *args: None)
    text = command("report", "s", "--store", grid.store, "-o", "out", "--figures", 1).text
    assert re.search(r"Drawing 1 figure. \d+ more are left out; --figures \d+ draws all", text)
    assert len(list(here.glob("out/figures/*.png"))) == 1
    assert "Figures left out" in (here / "out/index.html").read_text()
