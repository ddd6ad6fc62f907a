"""Plots the pictures that evaluations saved, such as example inputs, and heat maps of where masks cause failures."""

import io
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.report.charts import PAGE_INCHES, HeatMap, heat_maps
from orchestrator.report.configurations import Configuration, short_names
from orchestrator.report.estimates import PooledResult, grouped, with_row_name
from orchestrator.report.palette import Palette, best_of_each_hue
from orchestrator.report.plots import MOST_PANELS, Plot
from orchestrator.report.sheets import Strip, sheet
from orchestrator.report.wording import format_value, slug, subset_note
from orchestrator.store import layout
from tasks.core.arrays import from_npz
from tasks.core.pictures import tiles_of
from tasks.core.sizes import size_of
from tasks.evaluations.declarations import (
    ARRAYS_FILE,
    EXAMPLE_ANSWERS,
    EXAMPLE_ROWS,
    EXAMPLES_FILE,
    Declarations,
    ImageMaps,
    MaskMap,
)

MOST_STRIPS = 6
"""The number of results whose example pictures share one figure."""


def _saved_mask_map(result: PooledResult, declared: Declarations) -> MaskMap | None:
    """Return the description (`MaskMap`) of a heat map over mask positions that can be drawn for this result.

    An evaluation declares such heat maps, each drawn from a named array. This returns the first one whose array the
    result saved, or None if there is none.
    """
    saved = result.arrays_of(result.first_manifest)
    return next((mask_map for mask_map in declared.mask_maps if mask_map.array in saved), None)


def _draw_mask_maps(results: dict[str, PooledResult], mask_map: MaskMap) -> Figure:
    panels = {}
    for name, result in results.items():
        per_seed = []
        for manifest in result.manifests.values():
            counts = from_npz(result.store.read(manifest, ARRAYS_FILE))[mask_map.array]
            per_seed.append(counts / max(metric["n"] for metric in manifest.metrics.values()))
        # Average over the seeds, and over any axes after the mask's row and column.
        percents = 100 * np.mean(per_seed, axis=(0, *range(3, per_seed[0].ndim + 1)))
        rows, columns = ([str(number + 1) for number in range(length)] for length in percents.shape)
        panels[name] = HeatMap(percents, rows, columns)
    return heat_maps(panels, "Mask column", "Mask row", f"{mask_map.scale} (%)")


def mask_map_plots(
    results: list[PooledResult], declared: Declarations, palette: Palette, merits: dict[Configuration, float]
) -> Iterator[Plot]:
    """Yield heat maps of the share of images that fail at each mask position, with one figure per evaluation."""
    if not declared.mask_maps:
        return
    finished = [result for result in results if result.metrics and ARRAYS_FILE in result.first_manifest.files]
    for settings_label, same_settings in grouped(finished, lambda result: result.settings_label).items():
        by_config = {result.config: result for result in same_settings}
        configs = best_of_each_hue(by_config, palette.hue, lambda config: merits.get(config, -np.inf), MOST_PANELS)
        mask_map = _saved_mask_map(by_config[configs[0]], declared)
        if mask_map is None:
            continue
        chosen = {
            name: by_config[config]
            for config, name in short_names(configs).items()
            if _saved_mask_map(by_config[config], declared) == mask_map
        }
        caption = f"{mask_map.heading} at {settings_label}: {mask_map.caption}."
        draw = partial(_draw_mask_maps, chosen, mask_map)
        left_out = subset_note(len(chosen), len(by_config), "configurations")
        yield Plot(slug(f"failures {same_settings[0].settings_in_file_names}"), caption, draw, "failures", left_out)


def _image_name(image: str) -> str:
    return f"image {image}" if image.isdecimal() else image.rpartition("/")[2]


def _example_labels(result: PooledResult, declared: Declarations, count: int) -> list[str]:
    """Return a label for each of an evaluation's example pictures: the image's name, true class and prediction.

    The list is empty if it is not known which images the examples are.
    """
    arrays = result.arrays_of(result.first_manifest)
    table = result.store.table(result.first_manifest, layout.ROWS)
    if not (declared.answer in table.column_names or declared.sheets or EXAMPLE_ROWS in arrays):
        return []
    # If an image was evaluated several times, its picture is of the first time.
    rows = table.slice(0, 4096).to_pandas(integer_object_nulls=True).drop_duplicates("image")
    rows = rows.iloc[arrays[EXAMPLE_ROWS]] if EXAMPLE_ROWS in arrays else rows[:count]
    answers = arrays.get(EXAMPLE_ANSWERS, rows.get(declared.answer, [None] * len(rows)))
    labels = []
    for image, label, answer in zip(rows["image"], rows["label"], answers, strict=True):
        lines = [_image_name(image)]
        if label is not None:
            lines.append(f"true: {result.class_name(label)}")
        if answer is not None:
            lines.append("alert" if answer < 0 else f"\u2192 {result.class_name(answer)}")
        labels.append("\n".join(lines))
    return labels if len(labels) == count else []


def _image_maps(declared: Declarations, name: str) -> ImageMaps | None:
    return next((maps for maps in declared.image_maps if maps.file == name), None)


def _map_labels(result: PooledResult, declared: Declarations, maps: ImageMaps) -> list[str]:
    """Return a label for each image that has a map: the image's name, its true class, and the metric's value for it."""
    rows = result.store.table(result.first_manifest, layout.ROWS).take(
        result.arrays_of(result.first_manifest)[maps.rows]
    )
    about = declared.metric(maps.metric)
    labels = []
    for row in rows.to_pylist():
        value = f"{format_value(row[maps.metric], about)}{about.unit} {maps.word}"
        labels.append(f"{_image_name(row['image'])}\ntrue: {result.class_name(row['label'])}\n{value}")
    return labels


def _picture_heading(result: PooledResult, declared: Declarations) -> str:
    """Return a picture's heading: the model and evaluation that it comes from, and the first seed's main metric."""
    metrics = result.first_manifest.metrics
    heading = ", ".join([with_row_name(str(result.config), result), result.evaluation_name, *result.column_words()])
    if metrics:
        name = declared.in_order(metrics)[0]
        about = declared.metric(name)
        value = format_value(metrics[name]["value"], about)
        heading += f": {about.heading or about.label} {value}{about.unit} on {metrics[name]['n']:,} images"
    return heading


def _draw_picture(result: PooledResult, declared: Declarations, name: str) -> Figure:
    """Draw a picture that an evaluation saved. A grid of example images is cut up so that each can be labelled."""
    picture = Image.open(io.BytesIO(result.store.read(result.first_manifest, name)))
    heading = _picture_heading(result, declared)
    tiles = tiles_of(picture, size_of(result.states[0].record.facts["image_size"]))
    if tiles is not None and name == EXAMPLES_FILE and len(tiles) == 1:
        above = _example_labels(result, declared, tiles.shape[1])
        return sheet([Strip(heading, list(tiles), above)], widest_tile=1.2)
    maps = _image_maps(declared, name)
    if tiles is not None and maps:
        return sheet([Strip(heading, list(tiles), _map_labels(result, declared, maps))], widest_tile=1.2)
    if tiles is not None and name in declared.sheets:
        above = ["image", *(f"{declared.sheets[name]} {number}" for number in range(tiles.shape[1] - 1))]
        return sheet([Strip(heading, list(tiles), above, _example_labels(result, declared, len(tiles)))])
    inches = min(max(picture.width / 130, 1.2), PAGE_INCHES, 8 * picture.width / picture.height)
    on_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return sheet([Strip(heading, [[np.asarray(on_white.convert("RGB"))]])], widest_tile=inches)


def _draw_gallery(results: list[PooledResult], declared: Declarations) -> Figure:
    """Draw the example pictures of several results, one row for each."""
    strips = []
    for result in results:
        picture = Image.open(io.BytesIO(result.store.read(result.first_manifest, EXAMPLES_FILE)))
        tiles = tiles_of(picture, size_of(result.states[0].record.facts["image_size"]))
        assert tiles is not None
        above = _example_labels(result, declared, tiles.shape[1])
        strips.append(Strip(_picture_heading(result, declared), list(tiles), above))
    return sheet(strips)


def _galleries(results: list[PooledResult], declared: Declarations) -> Iterator[Plot]:
    """Yield figures that show the example pictures of all these results, a few in each."""
    for (dataset, model), group in grouped(
        results, lambda result: (result.config.dataset, result.config.model)
    ).items():
        kind = group[0].evaluation.kind
        caption = (
            f"Inputs of {kind} on {dataset} with {model}, before any defence, from the first images and the first "
            "seed. Those on which it succeeded come first. An arrow points to the answer."
        )
        for part in np.array_split(np.arange(len(group)), -(-len(group) // MOST_STRIPS)):
            draw = partial(_draw_gallery, [group[index] for index in part], declared)
            yield Plot(slug(f"{kind} gallery {dataset} {model}"), caption, draw, f"{kind} gallery")


def _picture_caption(result: PooledResult, declared: Declarations, name: str) -> str:
    subject = "Inputs as the model saw them" if name == EXAMPLES_FILE else f"The {name.removesuffix('.png')}"
    maps = _image_maps(declared, name)
    if maps:
        return (
            f"{maps.caption}: {result.config}, {result.description}, first seed. Above each image is its value "
            f"of {declared.metric(maps.metric).label}."
        )
    caption = f"{subject}: {result.config}, {result.description}, first seed."
    if declared.gallery:
        caption += f" Its file in the store is {layout.step_file(next(iter(result.manifests)), name)}."
    if name == EXAMPLES_FILE or name in declared.sheets:
        answer = "prediction" if declared.answer in (None, "prediction") else f"{declared.answer} label"
        caption += f" Any arrow points to the {answer}."
    return caption


def picture_plots(results: list[PooledResult], declared: Declarations) -> Iterator[Plot]:
    """Yield a figure for each PNG file that these evaluations saved.

    Pictures of example inputs look much alike, so only one is shown per dataset, unless a gallery is declared. It comes
    from the dataset's first configuration, and from the evaluation halfway through that configuration's list.
    """
    finished = [result for result in results if result.manifests]
    saved = [(result, name) for result in finished for name in result.first_manifest.files if name.endswith(".png")]
    chosen = [(result, name) for result, name in saved if name != EXAMPLES_FILE]
    with_examples = [result for result, name in saved if name == EXAMPLES_FILE]
    if declared.gallery:
        yield from _galleries(with_examples, declared)
        with_examples = []
    for same_dataset in grouped(with_examples, lambda result: result.config.dataset).values():
        of_first_config = [result for result in same_dataset if result.config == same_dataset[0].config]
        chosen.append((of_first_config[len(of_first_config) // 2], EXAMPLES_FILE))
    for result, name in chosen:
        stem = name.removesuffix(".png")
        yield Plot(
            slug(f"{result.evaluation.title} {result.config.model} {stem}"),
            _picture_caption(result, declared, name),
            partial(_draw_picture, result, declared, name),
            f"{result.evaluation.kind} {stem}",
        )
