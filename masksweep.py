"""masksweep's public API. The packages `tasks` and `orchestrator` are internal.

Names load at first use, so that importing this module is instant and certifying a model never loads Ray.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

_EXPORTS = {
    "orchestrator.api": ("run", "results", "rows", "load_model", "SweepFailed"),
    "tasks.api": ("certify", "Masker"),
    "tasks.defended": ("DefendedModel",),
    "tasks.saved_model": ("SavedModel",),
    "tasks.errors": ("InputError", "NotApplicable"),
    "tasks.registry": ("register",),
    "tasks.strategies": ("Strategy", "Batch"),
    "tasks.evaluations.base": ("Evaluation", "Chunk", "Outcome"),
    "tasks.evaluations.occlusion": ("Occlusion",),
    "tasks.data.dataset": ("Dataset",),
    "tasks.data.source": ("ArraySource",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def _import_own(package: str) -> None:
    """Import a package from beside this file, whatever a `tasks.py` in the user's folder would shadow."""
    source = Path(__file__).resolve().with_name(package) / "__init__.py"
    if package not in sys.modules and not source.exists():  # Ray ships each package to a folder of its own
        importlib.import_module(package)
    if package not in sys.modules:
        spec = importlib.util.spec_from_file_location(package, source)
        assert spec is not None and spec.loader is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    elif getattr(sys.modules[package], "PART_OF", None) != "masksweep":
        raise ImportError(
            f"masksweep needs the module name '{package}', which {sys.modules[package]} has taken. Rename that."
        )


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("masksweep")
    if name not in _MODULES:
        raise AttributeError(f"module 'masksweep' has no attribute '{name}'")
    _import_own("tasks")
    _import_own("orchestrator")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
