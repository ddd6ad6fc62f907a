"""Looking up strategies, evaluations, defences and other components by name, both built-in ones and plug-ins."""

import hashlib
import importlib
import linecache
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from tasks.core import user_code
from tasks.core.errors import InputError, suggest
from tasks.core.hashing import digest_of
from tasks.core.settings import Settings, spelling
from tasks.core.user_files import outside_digests
from tasks.core.values import Identity

_PLUGIN_PREFIX = "masksweep_plugin_"
_OUTSIDE_DIGESTS: dict[str, dict[str, str]] = {}
"""For each plug-in's module, the digests of the user's files that it imports from outside the sweep file's folder."""
PLUGIN_FILES: dict[str, tuple[str, str]] = {}
"""For each plug-in's module, its path as the sweep file gives it, and its text."""
_KEEPS_TAKEN_KINDS = ContextVar("keeps_taken_kinds", default=False)


class Registry:
    """A table of classes by their `kind`, the name that a sweep file uses for them.

    `noun` says what the classes are, for error messages. `modules` define the built-in classes, and are imported at
    first use.
    """

    def __init__(self, noun: str, *modules: str) -> None:
        self.noun = noun
        self._modules = modules
        self._classes: dict[str, Any] = {}

    def all(self) -> dict[str, Any]:
        """Return every registered class by its kind, importing the built-in ones first."""
        for module in self._modules:
            importlib.import_module(module)
        return {cls.kind: cls for cls in self._classes.values()}

    def get(self, name: object) -> Any:
        """Return the class with this name, ignoring letter case, spaces, hyphens and underscores, or None."""
        self.all()
        return self._classes.get(spelling(name))

    def find(self, name: object) -> Any:
        """Return the class with this name, or raise an `InputError` that suggests the closest name."""
        if (cls := self.get(name)) is None:
            raise InputError(f"unknown {self.noun} '{name}'. {suggest(name, self.all())}")
        return cls

    def add(self, cls: Any) -> None:
        """Register a class under its kind. It may replace another plug-in's class, but never a built-in one."""
        if not cls.is_built_in():
            self.all()  # import the built-in classes, so that a clash with one is seen
        taken = self._classes.get(spelling(cls.kind))
        if taken is not None and _KEEPS_TAKEN_KINDS.get():
            return
        if taken is not None and taken.is_built_in():
            raise InputError(f"'{cls.kind}' is a built-in {self.noun}. Give yours another kind.")
        self._put(cls)

    def _put(self, cls: Any) -> None:
        self._classes[spelling(cls.kind)] = cls


class _DefenceRegistry(Registry):
    """The table of defences. Each plug-in that certifies is also registered as the evaluation that does so."""

    def _put(self, cls: Any) -> None:
        # The built-in ones get theirs in certify.py, so that the API need not import it.
        if cls.certifies and not cls.is_built_in():
            EVALUATIONS.add(pkgutil.resolve_name("tasks.evaluations.certification:certification_class")(cls))
        super()._put(cls)


@contextmanager
def keeping_taken_kinds() -> Iterator[None]:
    """Provide a context in which registering a class under a kind that is taken does nothing, and is no error.

    A saved model's copy of a plug-in runs in it, so that loading the model replaces none of the user's current classes.
    """
    token = _KEEPS_TAKEN_KINDS.set(True)
    try:
        yield
    finally:
        _KEEPS_TAKEN_KINDS.reset(token)


STRATEGIES = Registry("strategy", "tasks.training.strategies", "tasks.training.gutout", "tasks.training.adversarial")
DATASETS = Registry("dataset", "tasks.data.named_datasets")
DEFENCES = _DefenceRegistry("defence", "tasks.defences.built_in", "tasks.defences.purifiers")
ATTACK_METHODS = Registry("attack method", "tasks.attacks.gradient", "tasks.attacks.random_search")
EVALUATIONS = Registry(
    "evaluation",
    "tasks.evaluations.certify",
    "tasks.evaluations.classify",
    "tasks.evaluations.attack",
    "tasks.evaluations.occlusion",
    "tasks.evaluations.salient_drop",
    "tasks.evaluations.feature_drop",
    "tasks.evaluations.attention",
    "tasks.evaluations.segment",
    "tasks.evaluations.adversarial_patch",
)


class Component(Settings):
    """The base class of strategies, evaluations, defences, attack methods and data sets, each with its settings.

    `kind` is the class's name in sweep files. Increase `version` whenever a change alters what the class computes, so
    that stored results are not reused.
    """

    kind: ClassVar[str]
    version: ClassVar[int] = 1
    registry: ClassVar[Registry]

    @classmethod
    def is_built_in(cls) -> bool:
        """Return whether this class is part of masksweep, and not from a plug-in."""
        return cls.__module__.startswith("tasks.")

    @classmethod
    def check_class(cls) -> None:
        """Raise `InputError` if the class cannot be registered as it is written. By default, any class can."""

    @classmethod
    def misplaced_setting(cls, error: Any, chosen_by: str) -> str | None:
        """Word a validation error for a setting that belongs to other classes of this sort. Otherwise return None.

        `chosen_by` is the key that chooses among those classes in a sweep file, such as "defence".
        """
        key = error["loc"][-1] if error["type"] == "extra_forbidden" else None
        owners = [kind for kind, other in cls.registry.all().items() if key in other.model_fields]
        if not owners:
            return None
        return f"{key} is a setting of {chosen_by}: {' or '.join(owners)}, not of {cls.kind}. Remove it."

    @classmethod
    def code(cls) -> Identity:
        """Return the values that identify this class's code in the id of a stored training or evaluation.

        These are its kind and version. A plug-in adds digests of its file and of the user's modules that it imports.
        """
        code: Identity = {"kind": cls.kind, "version": cls.version}
        if cls.__module__.startswith(_PLUGIN_PREFIX):
            code["plugin"] = cls.__module__.removeprefix(_PLUGIN_PREFIX)
        elif not cls.is_built_in():
            imported = user_code.digests([cls.__module__])
            if imported:
                code["plugin"] = digest_of(imported)
        if "plugin" in code:
            others = user_code.stray_digests() | _OUTSIDE_DIGESTS.get(cls.__module__, {})
            if others:
                code["modules"] = digest_of(others)
        return code


C = TypeVar("C", bound=type[Component])


def register(cls: C) -> C:
    """Make a class available to sweep files under its `kind`. Use it as a class decorator.

    Args:
        cls: A subclass of `Strategy`, `Evaluation`, `Defence`, `Purifier`, `AttackMethod` or `Dataset` that sets its
            own `kind`.

    Returns:
        The same class.

    Raises:
        InputError: If the class extends none of those, sets no `kind`, or takes the kind of a built-in class.
    """
    if not issubclass(cls, Component) or not isinstance(cls.__dict__.get("kind"), str):
        raise InputError(
            f"{cls.__name__} must extend Strategy, Evaluation, Defence, Purifier, AttackMethod or Dataset, and set "
            "kind = 'its_name'."
        )
    cls.check_class()
    cls.registry.add(cls)
    return cls


@dataclass(frozen=True)
class UserCode:
    """The text of a sweep's plug-ins and of the modules beside its sweep file, ready to be sent to workers."""

    base: str = ""
    """The sweep file's folder."""
    plugins: dict[str, str] = field(default_factory=dict)
    modules: user_code.Sources = field(default_factory=dict)

    def load(self) -> None:
        """Make the user's modules importable in this process, and run the plug-ins to register their classes."""
        user_code.serve(self.base, self.modules)
        for filename, source in self.plugins.items():
            load_plugin(filename, source)


def load_plugin(filename: str, source: str) -> None:
    """Run a plug-in's source text as a new module. If it fails, raise `InputError` with the failing line's number.

    Plug-ins are passed as text so that workers need no access to the file. The new module is named after a digest of
    that text and of the user's modules that it imports. `Component.code` puts this digest into the ids of stored
    results.
    """
    digest = hashlib.sha256(source.encode()).hexdigest()
    imported = user_code.digests(user_code.imported_by(source))
    name = _PLUGIN_PREFIX + (digest_of([digest, imported]) if imported else digest)
    _OUTSIDE_DIGESTS[name] = outside_digests(user_code.imported_by(source))
    PLUGIN_FILES[name] = filename, source
    module = sys.modules[name] = types.ModuleType(name)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    try:
        exec(compile(source, filename, "exec"), module.__dict__)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise InputError(f"{filename}:{line}: the plug-in failed: {type(error).__name__}: {error}") from error
