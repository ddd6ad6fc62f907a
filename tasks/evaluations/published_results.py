"""Results printed in the Greedy Cutout and ViT occlusion papers, which reports show beside a sweep's own.

They are cited data, in percent: masksweep measured none of them.
"""

from dataclasses import dataclass

from tasks.core.values import Columns

_AS_IN_THE_PAPER = dict(
    patches=1, shape="given", fill="mean", cascade=None, train_fill="mean", train_holes=2, train_size=None
)


@dataclass(frozen=True)
class PublishedResult:
    """One number from a paper, with the settings under which it was measured."""

    table: str
    """Where in the paper it is printed."""
    metric: str
    percent: float
    where: Columns
    """The values that a result's columns must have. Models and data sets are named as in the shipped sweep files."""

    def applies_to(self, columns: Columns) -> bool:
        """Tell whether a result with these columns was measured under the same settings as the paper's number."""
        usual = _AS_IN_THE_PAPER if self.where["evaluation"] == "certify" else {}
        return (usual | self.where).items() <= (usual | columns).items()


@dataclass(frozen=True)
class Paper:
    """A paper's citation, and the numbers that are quoted from it."""

    citation: str
    figures: list[PublishedResult]


_A1_DATASETS = (("imagenette", 39), ("imagenet", 39), ("cifar10", 35), ("cifar100", 35), ("svhn", 35))
_A1 = {  # by strategy: the five data sets with 3x3 masks, then with 6x6
    "rand_3x3": (94.3, 52.7, 83.0, 59.8, 53.0, 96.5, 56.7, 88.3, 67.9, 67.1),
    "rand_6x6": (93.6, 50.6, 79.5, 54.9, 42.2, 96.0, 56.7, 86.0, 64.4, 61.3),
    "rand": (94.7, 52.7, 83.1, 60.1, 52.0, 96.4, 58.3, 88.4, 68.5, 67.7),
    "grid_3x3": (95.3, 57.9, 88.0, 67.3, 62.7, 97.3, 60.5, 92.2, 74.6, 74.0),
    "grid_6x6": (95.3, None, None, None, 61.1, 97.2, None, None, None, 78.1),
    "greedy_3x3": (95.1, 58.3, 87.9, 66.6, 62.5, 97.2, 61.2, 92.2, 74.2, 73.8),
    "greedy_6x6": (95.1, 56.6, 86.2, 64.4, 60.6, 97.5, 63.8, 91.8, 74.3, 77.9),
    "greedy": (95.5, 57.7, 87.5, 66.0, 63.3, 97.3, 62.3, 92.0, 74.5, 76.8),
}
_MAIN_TEXT = {  # by model, data set, patch and masks. The other figures for ViT-B are in Table A1 too
    ("vit-b", "imagenet", 39, 3): {"cutout": 52.5},
    ("vit-b", "imagenet", 39, 6): {"cutout": 58.1},
    ("vit-b", "cifar100", 35, 6): {"cutout": 69.1},
    ("resnetv2", "imagenet", 39, 3): {"cutout": 45.1, "gutout": 46.9, "greedy": 51.2, "grid_3x3": 51.6},
}
_FEATURE_DROP = {  # for each site: 25%, 50% and 75% dropped
    ("Table 6", "vit-l"): {
        1: (75.72, 67.62, 25.99),
        3: (74.74, 66.86, 28.89),
        5: (73.32, 60.56, 29.69),
        7: (75.56, 69.65, 53.42),
        9: (76.16, 70.59, 42.63),
        11: (76.28, 66.15, 28.95),
    },
    ("Table 6", "deit-b"): {
        1: (57.36, 38.51, 15.17),
        3: (48.46, 32.61, 11.60),
        5: (54.67, 40.70, 14.10),
        7: (55.44, 43.90, 24.10),
        9: (50.54, 28.43, 18.21),
        11: (61.97, 35.10, 10.94),
    },
    ("Table 7", "resnet50"): {
        1: (0.14, 0.09, 0.05),
        2: (45.09, 4.91, 0.23),
        3: (69.19, 28.35, 0.52),
        4: (73.95, 64.12, 18.95),
        5: (75.74, 75.21, 73.57),
    },
}
_CORNER_ORDER = ("top_right", "top_left", "bottom_right", "bottom_left")
_CORNERS = {
    "resnet50": (5.59, 5.71, 4.86, 5.30),
    "deit-t": (51.21, 51.38, 50.61, 50.70),
    "deit-s": (63.14, 63.01, 62.62, 62.79),
    "deit-b": (69.37, 69.29, 69.18, 69.20),
}


def _certified(
    table: str, percent: float, model: str, strategy: str, dataset: str, patch: int, masks: int
) -> PublishedResult:
    where = dict(model=model, strategy=strategy, dataset=dataset, masks=masks, patch_h=patch, patch_w=patch)
    return PublishedResult(table, "certified_accuracy", percent, where | {"evaluation": "certify"})


def _greedy_cutout() -> list[PublishedResult]:
    """List the Greedy Cutout paper's certified accuracies, from its Table A1 and its main text."""
    columns = [(*dataset, masks) for masks in (3, 6) for dataset in _A1_DATASETS]
    appendix = [
        _certified("Table A1", percent, "vit-b", strategy, *column)
        for strategy, row in _A1.items()
        for column, percent in zip(columns, row, strict=True)
        if percent is not None
    ]
    return appendix + [
        _certified("Main text", percent, model, strategy, dataset, patch, masks)
        for (model, dataset, patch, masks), row in _MAIN_TEXT.items()
        for strategy, percent in row.items()
    ]


def _occlusion() -> list[PublishedResult]:
    """List the ViT occlusion paper's accuracies with dropped features, and with the image in a corner."""
    base = {"dataset": "imagenet", "strategy": "pretrained"}
    features = [
        PublishedResult(
            table, "accuracy", percent, base | dict(evaluation="feature_drop", model=model, site=site, drop=drop)
        )
        for (table, model), sites in _FEATURE_DROP.items()
        for site, row in sites.items()
        for drop, percent in zip((0.25, 0.5, 0.75), row, strict=True)
    ]
    return features + [
        PublishedResult("Table 8", "accuracy", percent, base | dict(evaluation="corner", model=model, corner=corner))
        for model, row in _CORNERS.items()
        for corner, percent in zip(_CORNER_ORDER, row, strict=True)
    ]


PUBLISHED = {
    "greedy-cutout": Paper("the Greedy Cutout paper (arXiv 2306.12610)", _greedy_cutout()),
    "vit-occlusion": Paper("the ViT occlusion paper's appendix (arXiv 2105.10497)", _occlusion()),
}
