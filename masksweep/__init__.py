"""masksweep's public API. The packages `tasks` and `orchestrator` are internal.

Names load at first use, so that importing this module is instant and certifying a model never loads Ray. Type
checkers and editors read the same names from the imports below, and a test keeps the two lists alike.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.api import SweepFailed as SweepFailed
    from orchestrator.api import load_model as load_model
    from orchestrator.api import results as results
    from orchestrator.api import rows as rows
    from orchestrator.api import run as run
    from orchestrator.store.errors import StoreError as StoreError
    from tasks.api import Masker as Masker
    from tasks.api import certify as certify
    from tasks.attacks.base import AttackMethod as AttackMethod
    from tasks.attacks.batch import AttackBatch as AttackBatch
    from tasks.core.arrays import Arrays as Arrays
    from tasks.core.errors import InputError as InputError
    from tasks.core.errors import MasksweepError as MasksweepError
    from tasks.core.errors import NotApplicable as NotApplicable
    from tasks.core.registry import register as register
    from tasks.core.sizes import Size as Size
    from tasks.data.dataset import Dataset as Dataset
    from tasks.data.preprocess import Preprocess as Preprocess
    from tasks.data.source import ArraySource as ArraySource
    from tasks.data.source import Source as Source
    from tasks.defences.base import Defence as Defence
    from tasks.defences.certifier import ALERT as ALERT
    from tasks.defences.certifier import Verdict as Verdict
    from tasks.defences.defended_model import DefendedModel as DefendedModel
    from tasks.defences.detection import Detection as Detection
    from tasks.defences.double_masking import Certificate as Certificate
    from tasks.defences.mask_sets import MaskSet as MaskSet
    from tasks.defences.purifiers import Purifier as Purifier
    from tasks.defences.saved_model import SavedModel as SavedModel
    from tasks.defences.smoothing import Vote as Vote
    from tasks.defences.views import Views as Views
    from tasks.evaluations.base import Evaluation as Evaluation
    from tasks.evaluations.base import Outcome as Outcome
    from tasks.evaluations.declarations import Axis as Axis
    from tasks.evaluations.declarations import Declarations as Declarations
    from tasks.evaluations.declarations import Metric as Metric
    from tasks.evaluations.loaded_model import Chunk as Chunk
    from tasks.evaluations.loaded_model import LoadedModel as LoadedModel
    from tasks.evaluations.occlusion import Occlusion as Occlusion
    from tasks.models.setup import ModelSetup as ModelSetup
    from tasks.models.windows import windowed as windowed
    from tasks.scoring.scorer import ViewScorer as ViewScorer
    from tasks.training.base import Batch as Batch
    from tasks.training.base import Strategy as Strategy
    from tasks.training.losses import Outputs as Outputs
    from tasks.training.search import Losses as Losses

    __version__: str

_EXPORTS = {
    "orchestrator.api": ("SweepFailed", "load_model", "results", "rows", "run"),
    "orchestrator.store.errors": ("StoreError",),
    "tasks.api": ("Masker", "certify"),
    "tasks.attacks.base": ("AttackMethod",),
    "tasks.attacks.batch": ("AttackBatch",),
    "tasks.core.arrays": ("Arrays",),
    "tasks.core.errors": ("InputError", "MasksweepError", "NotApplicable"),
    "tasks.core.registry": ("register",),
    "tasks.core.sizes": ("Size",),
    "tasks.data.dataset": ("Dataset",),
    "tasks.data.preprocess": ("Preprocess",),
    "tasks.data.source": ("ArraySource", "Source"),
    "tasks.defences.base": ("Defence",),
    "tasks.defences.certifier": ("ALERT", "Verdict"),
    "tasks.defences.defended_model": ("DefendedModel",),
    "tasks.defences.detection": ("Detection",),
    "tasks.defences.double_masking": ("Certificate",),
    "tasks.defences.mask_sets": ("MaskSet",),
    "tasks.defences.purifiers": ("Purifier",),
    "tasks.defences.saved_model": ("SavedModel",),
    "tasks.defences.smoothing": ("Vote",),
    "tasks.defences.views": ("Views",),
    "tasks.evaluations.base": ("Evaluation", "Outcome"),
    "tasks.evaluations.declarations": ("Axis", "Declarations", "Metric"),
    "tasks.evaluations.loaded_model": ("Chunk", "LoadedModel"),
    "tasks.evaluations.occlusion": ("Occlusion",),
    "tasks.models.setup": ("ModelSetup",),
    "tasks.models.windows": ("windowed",),
    "tasks.scoring.scorer": ("ViewScorer",),
    "tasks.training.base": ("Batch", "Strategy"),
    "tasks.training.losses": ("Outputs",),
    "tasks.training.search": ("Losses",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}


def _import_own(package: str) -> None:
    """Import one of masksweep's internal packages, even if a file such as the user's `tasks.py` would shadow it."""
    source = Path(__file__).resolve().parent.with_name(package) / "__init__.py"
    if package not in sys.modules and not source.exists():  # Ray ships each package to a folder of its own
        importlib.import_module(package)
    if package not in sys.modules:
        spec = importlib.util.spec_from_file_location(package, source)
        assert spec is not None and spec.loader is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    elif getattr(sys.modules[package], "PART_OF", None) != "masksweep":
        raise ImportError(
            f"masksweep needs the module name '{package}', but {sys.modules[package]} has taken it. Rename that module."
        )


def _load(name: str) -> object:
    """Import a public name on first use. This serves as the module's `__getattr__`."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("masksweep")
    if name not in _MODULES:
        raise AttributeError(f"module 'masksweep' has no attribute '{name}'")
    _import_own("tasks")
    _import_own("orchestrator")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)


if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any name
    __all__ = sorted(_MODULES)
    __getattr__ = _load
