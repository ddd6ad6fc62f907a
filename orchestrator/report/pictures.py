"""The pictures and mask maps that steps saved, each with whose it is and what was predicted."""

import io
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.report.estimates import Line, Series, grouped, short_names
from orchestrator.report.figures import PAGE, heat_maps
from orchestrator.report.palette import Palette, best_of_each_hue
from orchestrator.report.plots import MOST_PANELS, Plot, shown_of
from orchestrator.report.sheets import Strip, sheet
from orchestrator.report.table import in_digits, slug
from orchestrator.store import layout
from tasks.core.arrays import Arrays, from_npz
from tasks.core.pictures import tiles_of
from tasks.core.sizes import size_of
from tasks.evaluations.declarations import (
    ARRAYS_FILE,
    EXAMPLE_ANSWERS,
    EXAMPLE_ROWS,
    EXAMPLES_FILE,
    Declarations,
    MaskMap,
)


def _arrays(series: Series) -> Arrays:
    return from_npz(series.store.read(series.first, ARRAYS_FILE)) if ARRAYS_FILE in series.first.files else {}


def _map_in(series: Series, declared: Declarations) -> MaskMap | None:
    saved = _arrays(series)
    return next((one for one in declared.mask_maps if one.array in saved), None)


def _draw_mask_maps(chosen: dict[str, Series], about: MaskMap) -> Figure:
    panels = {}
    for name, series in chosen.items():
        each = [
            from_npz(series.store.read(manifest, ARRAYS_FILE))[about.array]
            / max(m["n"] for m in manifest.result["metrics"])
            for manifest in series.manifests.values()
        ]
        shares = 100 * np.mean(each, axis=(0, *range(3, each[0].ndim + 1)))
        rows, columns = ([str(number + 1) for number in range(count)] for count in shares.shape)
        panels[name] = shares, rows, columns
    return heat_maps(panels, "Mask column", "Mask row", f"{about.scale} (%)")


def mask_map_plots(
    all_series: list[Series], declared: Declarations, palette: Palette, merits: dict[Line, float]
) -> Iterator[Plot]:
    done = [
        series for series in all_series if declared.mask_maps and series.metrics and ARRAYS_FILE in series.first.files
    ]
    for condition, own in grouped(done, lambda series: series.condition).items():
        by_line = {series.line: series for series in own}
        lines = best_of_each_hue(by_line, palette.hue, lambda line: merits.get(line, -np.inf), MOST_PANELS)
        if about := _map_in(by_line[lines[0]], declared):
            chosen = {
                name: by_line[line]
                for line, name in short_names(lines).items()
                if _map_in(by_line[line], declared) == about
            }
            caption = f"{about.heading} at {condition}: {about.caption}."
            draw = partial(_draw_mask_maps, chosen, about)
            yield Plot(
                slug(f"failures {condition}"), caption, draw, "failures", shown_of(len(chosen), len(by_line), "lines")
            )


def _about_examples(series: Series, declared: Declarations, count: int) -> list[str]:
    """For each example: its name, its class and the prediction. Nothing, if it is not known which images they are."""
    arrays, table = _arrays(series), series.store.table(series.first, layout.ROWS)
    if not (declared.answer in table.column_names or declared.sheets or EXAMPLE_ROWS in arrays):
        return []
    rows = (
        table.slice(0, 4096).to_pandas(integer_object_nulls=True).drop_duplicates("image")
    )  # of repeats, the first is shown
    rows = rows.iloc[arrays[EXAMPLE_ROWS]] if EXAMPLE_ROWS in arrays else rows[:count]
    answers = arrays.get(EXAMPLE_ANSWERS, rows.get(declared.answer, [None] * len(rows)))
    about = []
    for image, label, answer in zip(rows["image"], rows["label"], answers, strict=True):
        lines = [f"image {image}" if image.isdecimal() else image.rpartition("/")[2]]
        lines += [] if label is None else [f"is {series.class_name(label)}"]
        lines += [] if answer is None else ["alert" if answer < 0 else f"\u2192 {series.class_name(answer)}"]
        about.append("\n".join(lines))
    return about if len(about) == count else []


def _heading(series: Series, declared: Declarations) -> str:
    """With the first seed's headline result."""
    results = {m["metric"]: m for m in series.first.result["metrics"]}
    heading = f"{series.line}, {', '.join([series.step.kind, *series.settings()])}"
    for name in declared.in_order(results)[:1]:
        about, found = declared.metric(name), results[name]
        heading += f": {about.label} {in_digits(found['value'], about)}{about.unit} on {found['n']:,} images"
    return heading


def _draw_picture(series: Series, declared: Declarations, name: str) -> Figure:
    picture, heading = Image.open(io.BytesIO(series.store.read(series.first, name))), _heading(series, declared)
    tiles = tiles_of(picture, size_of(series.states[0].record.facts["image_size"]))
    if tiles is not None and name == EXAMPLES_FILE and len(tiles) == 1:
        return sheet([Strip(heading, list(tiles), _about_examples(series, declared, tiles.shape[1]))], widest_tile=1.2)
    if tiles is not None and name in declared.sheets:
        above = ["image", *(f"{declared.sheets[name]} {number}" for number in range(tiles.shape[1] - 1))]
        return sheet([Strip(heading, list(tiles), above, _about_examples(series, declared, len(tiles)))])
    inches = min(picture.width / 130, PAGE, 8 * picture.width / picture.height)
    return sheet([Strip(heading, [[np.asarray(picture.convert("RGB"))]])], widest_tile=inches)


def picture_plots(all_series: list[Series], declared: Declarations) -> Iterator[Plot]:
    """Of the example inputs, only each data set's first line at the middle level."""
    found = [(s, name) for s in all_series if s.manifests for name in s.first.files if name.endswith(".png")]
    chosen = [(series, name) for series, name in found if name != EXAMPLES_FILE]
    for own in grouped((s for s, name in found if name == EXAMPLES_FILE), lambda series: series.line.dataset).values():
        first_line = [series for series in own if series.line == own[0].line]
        chosen.append((first_line[len(first_line) // 2], EXAMPLES_FILE))
    for series, name in chosen:
        stem = name.removesuffix(".png")
        what = "Inputs as the model saw them" if name == EXAMPLES_FILE else f"The {stem}"
        caption = f"{what}: {series.line}, {series.step.shown}, first seed."
        answer = "prediction" if declared.answer in (None, "prediction") else f"{declared.answer} label"
        caption += f" Any arrow points to the {answer}." * (name == EXAMPLES_FILE or name in declared.sheets)
        draw = partial(_draw_picture, series, declared, name)
        yield Plot(slug(f"{series.step.title} {series.line.model} {stem}"), caption, draw, f"{series.step.kind} {stem}")
