"""Sets a model up to be evaluated on another data set than its own, with the classes matched by name."""

from dataclasses import replace

from tasks.core.errors import InputError, some
from tasks.data.classes import are_indices, synset_words
from tasks.data.data_info import DataInfo
from tasks.data.dataset import Dataset
from tasks.models.heads import positions_among
from tasks.models.setup import ModelSetup


def _matched_outputs(own: ModelSetup, dataset: Dataset, classes: list[str]) -> list[int]:
    """Return the model's output for each class of another data set, or raise `InputError` if one has none."""
    assert own.data is not None
    own_classes = own.data.classes
    own_outputs = own.class_outputs or list(range(len(own_classes)))
    counts_own_classes = are_indices(classes) and not are_indices(own_classes)
    if counts_own_classes and dataset.class_order == "numeric" and max(map(int, classes)) < len(own_classes):
        return [own_outputs[int(name)] for name in classes]

    named = own.output_names()
    words = synset_words(list(named.values()))
    found: list[int | None] = [None] * len(classes)
    for names, outputs in (
        (own_classes, own_outputs),
        (list(named.values()), list(named)),
        ([words.get(name, name) for name in named.values()], list(named)),
    ):
        for number, place in enumerate(positions_among(classes, names)):
            if found[number] is None and place is not None:
                found[number] = outputs[place]
    unknown = [name for name, output in zip(classes, found, strict=True) if output is None]
    if not unknown:
        return [output for output in found if output is not None]
    remedy = "Name them as the model does, or leave their images out with exclude:"
    if counts_own_classes:
        remedy = f"If label 0 is {own_classes[0]}, and so on in order, say so with class_order: numeric"
    raise InputError(
        f"the model has no class called {some(unknown, 4)}. Its classes are {some(list(named.values()), 4)}. {remedy}."
    )


def set_up_elsewhere(own: ModelSetup, dataset: Dataset, data: DataInfo | None) -> ModelSetup:
    """Return the `ModelSetup` with which a model is evaluated on another data set.

    The model keeps the head, the preprocessing and the patch that it has on its own data set.
    """
    if dataset.only_own_classes:
        raise InputError(
            "only_own_classes cuts the head down, which makes another model. List this dataset under datasets: of a "
            "sweep with weights: {sweep: NAME}."
        )
    if own.data is None or data is None:
        return replace(own, dataset=dataset, data=None)
    setup = replace(own, dataset=dataset, data=data, class_outputs=None, note=None, fixed_names=own.output_names())
    if not data.labelled or not own.outputs:
        return setup
    outputs = _matched_outputs(own, dataset, data.classes)
    note = None
    if len(set(outputs)) < own.outputs:
        note = f"it has {len(set(outputs)):,} of the model's {own.outputs:,} classes, and any of those can be predicted"
    return replace(setup, class_outputs=None if outputs == list(range(len(outputs))) else outputs, note=note)
