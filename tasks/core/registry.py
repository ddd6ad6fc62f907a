"""Strategies, evaluations and data sets by name, the built-in ones and those from users' plug-ins."""

import hashlib
import importlib
import linecache
import sys
import traceback
import types
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from tasks.core import user_code
from tasks.core.errors import InputError, suggest
from tasks.core.hashing import digest_of
from tasks.core.own_files import outside_digests
from tasks.core.settings import Settings, spelling
from tasks.core.values import Identity

_PLUGIN_PREFIX = "masksweep_plugin_"
_OUTSIDE: dict[str, dict[str, str]] = {}
"""For each plug-in's module: the digests of the user's files that it imports from elsewhere than its sweep's folder."""


class Registry:
    """Classes by `kind`. The modules that define the built-in ones are imported at first use."""

    def __init__(self, noun: str, *modules: str) -> None:
        self.noun, self._modules = noun, modules
        self._classes: dict[str, Any] = {}

    def all(self) -> dict[str, Any]:
        for module in self._modules:
            importlib.import_module(module)
        return {cls.kind: cls for cls in self._classes.values()}

    def get(self, name: object) -> Any:
        self.all()
        return self._classes.get(spelling(name))

    def find(self, name: object) -> Any:
        if (cls := self.get(name)) is None:
            raise InputError(f"unknown {self.noun} '{name}'. {suggest(name, self.all())}")
        return cls

    def add(self, cls: Any) -> None:
        if not cls.is_built_in():
            self.all()
        taken = self._classes.get(spelling(cls.kind))
        if taken is not None and taken.is_built_in():
            raise InputError(f"'{cls.kind}' is a built-in {self.noun}. Give yours another kind.")
        self._classes[spelling(cls.kind)] = cls


STRATEGIES = Registry("strategy", "tasks.training.strategies", "tasks.training.gutout")
DATASETS = Registry("dataset", "tasks.data.named")
EVALUATIONS = Registry(
    "evaluation",
    *(
        f"tasks.evaluations.{module}"
        for module in ("certify", "attack", "occlusion", "salient_drop", "feature_drop", "attention", "segment")
    ),
    *(f"tasks.evaluations.{module}" for module in ("adversarial_patch", "detect", "smooth")),
)


class Component(Settings):
    """One class beside its settings. Raise `version` whenever what it computes changes."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1
    registry: ClassVar[Registry]

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("tasks.")

    @classmethod
    def code(cls) -> Identity:
        """What stands for the class in a step's id; for a plug-in, also its file and the modules that it imports."""
        code: Identity = {"kind": cls.kind, "version": cls.version}
        if cls.__module__.startswith(_PLUGIN_PREFIX):
            code["plugin"] = cls.__module__.removeprefix(_PLUGIN_PREFIX)
        elif not cls.is_built_in() and (imported := user_code.digests([cls.__module__])):
            code["plugin"] = digest_of(imported)
        if "plugin" in code and (others := user_code.stray_digests() | _OUTSIDE.get(cls.__module__, {})):
            code["modules"] = digest_of(others)
        return code


C = TypeVar("C", bound=type[Component])


def register(cls: C) -> C:
    """Class decorator: make a strategy, evaluation or data set available by its `kind`."""
    if not issubclass(cls, Component) or not isinstance(cls.__dict__.get("kind"), str):
        raise InputError(f"{cls.__name__} must extend Strategy, Evaluation or Dataset and set kind = 'its_name'.")
    cls.registry.add(cls)
    return cls


@dataclass(frozen=True)
class UserCode:
    """A sweep's plug-ins, and the modules from beside its file, as text."""

    base: str = ""
    plugins: dict[str, str] = field(default_factory=dict)
    modules: user_code.Sources = field(default_factory=dict)

    def load(self) -> None:
        user_code.serve(self.base, self.modules)
        for filename, source in self.plugins.items():
            load_plugin(filename, source)


def load_plugin(filename: str, source: str) -> None:
    """Run a plug-in's source. It travels as text, so that workers need not see the file."""
    digest, imported = hashlib.sha256(source.encode()).hexdigest(), user_code.digests(user_code.imported_by(source))
    name = _PLUGIN_PREFIX + (digest_of([digest, imported]) if imported else digest)
    _OUTSIDE[name] = outside_digests(user_code.imported_by(source))
    module = sys.modules[name] = types.ModuleType(name)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    try:
        exec(compile(source, filename, "exec"), module.__dict__)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise InputError(f"{filename}:{line}: the plug-in failed: {type(error).__name__}: {error}") from error
