"""Converts what earlier releases wrote to today's shape, and says which of their results cannot be trusted.

Maps and manifests are converted as they are read, so no other module knows their older forms. Nothing is written back:
a sweep's map is replaced when the sweep next runs. The conversions work on parsed JSON, before it is validated.

- The first release's maps have no source, declarations, title parts, defences or class names, and its manifests have
  no cell label and no readings of the device's use.
- In both earlier releases, a plug-in could take the name of a built-in evaluation or column, and a user's own model
  had no record of its code. A certified defence had no `preference`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tasks.core.registry import EVALUATIONS
from tasks.core.settings import pixels
from tasks.core.values import Columns, Identity
from tasks.defences.claims import RIGHT, RIGHT_OR_ALERT, Preference, Promise, describe_promise, kind_of
from tasks.evaluations.declarations import Declarations

Json = dict[str, Any]
ReadIdentities = Callable[[set[str]], Mapping[str, Identity]]
"""Returns the identity in the manifest of each of the given steps that has finished."""

UNKNOWN_FILE_KEY = "earlier"
"""Names the list of kept cells for a map that does not say which sweep file it came from."""
RESULTS_MAY_BE_WRONG = (
    "an earlier release made these results, and some could be wrong, as CHANGELOG.md lists. Run the sweep again: "
    "only the steps that were affected are redone."
)
WINNER_MAY_BE_CONSTANT = (
    "an earlier release chose the winner, which may always answer one class. Run the sweep again to choose afresh; "
    "no finished step is redone."
)

_CERTIFYING_KINDS = {"certify", "attack", "detect", "smooth"}
_EARLIER_DEFENCES: dict[str, tuple[Preference, Promise]] = {
    "certify": (Preference.DOUBLE_MASKING, RIGHT),
    "detect": (Preference.DETECTION, RIGHT_OR_ALERT),
    "smooth": (Preference.SMOOTHING, RIGHT),
}
_KINDS_THAT_PLUG_INS_COULD_TAKE = {"detect", "smooth"}
_BUILT_IN_SUFFIX = "_builtin"  # marked our column when a plug-in's setting had its name
_PLUG_IN_SUFFIX = "_plugin"  # marks the plug-in's column instead, after the upgrade
_TRAINING_PREFIX = "train_"
# Result columns whose names a plug-in's setting was allowed to have.
_RESERVED_SINCE = {
    *("split", "title", "selected", "training_id", "class_name"),
    *("ci_low", "ci_high", "skipped", "search_passes", "training_seconds", "status", "note"),
}


def upgrade_map(sweep: Json, read_identities: ReadIdentities) -> None:
    """Convert a parsed sweep.json to the current format, in place. One that is current keeps its content."""
    if sweep.get("source") is None:
        sweep["source"] = _unknown_source(sweep["name"])
    if sweep.get("declarations") is None:
        sweep["declarations"] = {}
        for step in _evaluations(sweep):
            step["parts"] = _title_parts(step)
            step["defence"] = _double_masking(step["columns"])
    _rename_searches(sweep)
    _remove_plug_in_defences(_evaluations(sweep), read_identities)
    _complete_defences(_evaluations(sweep))
    _rename_clashing_columns(sweep)
    classes = sweep.setdefault("classes", {})
    for key, model in sweep["models"].items():
        classes.setdefault(key, dict(enumerate(model["config"].get("label_names", ()))))
        _add_code_record(model["config"], sweep["source"]["modules"])


def _evaluations(sweep: Json) -> list[Json]:
    return [step for cell in sweep["cells"] for step in cell["evaluations"]]


def _rename_searches(sweep: Json) -> None:
    """Rename the old keys `searches` and `search` in a parsed sweep.json to `studies` and `study`, in place."""
    sweep.setdefault("studies", sweep.pop("searches", {}))
    for cell in sweep["cells"]:
        candidate = cell.get("candidate")
        if candidate and "search" in candidate:
            candidate["study"] = candidate.pop("search")


def _unknown_source(name: str) -> Json:
    return {"origin": name, "from_store": "", "written": {}, "ran": {}, "plugins": {}, "modules": {}}


class InstalledDeclarations(Mapping[str, Declarations]):
    """Maps each kind of evaluation to its `Declarations` (how to show its results), read from its installed class.

    It stands in for the declarations that an old sweep.json lacks. A class is looked up only when needed, because that
    imports PyTorch, which the launcher and `masksweep status` avoid.
    """

    def __init__(self, kinds: set[str]) -> None:
        self._kinds = sorted(kinds)

    def __getitem__(self, kind: str) -> Declarations:
        if kind not in self._kinds:
            raise KeyError(kind)
        from tasks.evaluations.base import Evaluation

        return (EVALUATIONS.get(kind) or Evaluation).declarations()

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)


# Defences and titles


def _has_double_masking_settings(columns: Columns) -> bool:
    sizes = (columns.get(key) for key in ("masks", "patch_h", "patch_w"))
    return all(isinstance(size, int) for size in sizes) and columns.get("fill") in ("mean", "black")


def _title_parts(step: Json) -> list[tuple[str, str]]:
    """Split an evaluation's title from masksweep's first release, such as certify/39px/6x6, into (setting, text) pairs.

    Those titles did not name every setting. For double masking the first two parts are `patch` and `masks`, and a
    percentage is `drop`. Any other part begins with its setting's name.
    """
    leading = ["patch", "masks"] if _has_double_masking_settings(step["columns"]) else []
    parts = []
    for text in (step.get("label") or step["title"]).split("/")[1:]:
        if leading:
            setting = leading.pop(0)
        elif text.endswith("%"):
            setting = "drop"
        else:
            setting = text.partition(" ")[0]
        parts.append((setting, text))
    return parts


def _double_masking(columns: Columns) -> Json | None:
    """Return the `defence` entry for an evaluation in a first-release sweep.json, or None if it has no defence.

    That release had only double masking, so the entry is built from the patch, masks and fill among `columns`.
    """
    if not _has_double_masking_settings(columns):
        return None
    patch = pixels((columns["patch_h"], columns["patch_w"]))
    return {
        "settings": {"patch": patch, "masks": columns["masks"], "fill": columns["fill"]},
        "metric": "certified_accuracy",
    }


def _remove_plug_in_defences(steps: list[Json], read_identities: ReadIdentities) -> None:
    """Clear the `defence` entry of each evaluation in `steps` that is not a built-in one which certifies a defence.

    Earlier releases recorded double masking for any plug-in with the settings `masks`, `patch` and `fill`, whatever it
    measured. A plug-in that has a built-in evaluation's name is recognised from its manifest, by `read_identities`.
    """
    defended = [step for step in steps if step.get("defence") and "preference" not in step["defence"]]
    ambiguous = {step["id"] for step in defended if step["id"] and step["kind"] in _KINDS_THAT_PLUG_INS_COULD_TAKE}
    identities = read_identities(ambiguous)
    for step in defended:
        if step["kind"] not in _CERTIFYING_KINDS or "plugin" in identities.get(step["id"], {}):
            step["defence"] = None


def _complete_defences(steps: list[Json]) -> None:
    """Give each defence that an earlier release recorded its preference, and its guarantee in the current wording.

    A report compares two defences only if that text is the same for both.
    """
    for step in steps:
        defence = step.get("defence")
        if defence and "preference" not in defence:
            defence["preference"], promise = _EARLIER_DEFENCES[kind_of(defence["settings"])]
            defence["promise"] = describe_promise(defence["settings"], promise)


# Columns


def _rename_clashing_columns(sweep: Json) -> None:
    """Resolve name clashes between a plug-in's result columns and built-in ones in a parsed sweep.json, in place.

    The plug-in's column becomes NAME_plugin. A built-in column that was stored as NAME_builtin becomes NAME again.
    """
    types = sweep["column_types"]
    displaced = {name for name in types if name + _BUILT_IN_SUFFIX in types}
    clashing = displaced | (types.keys() & _RESERVED_SINCE)
    if not clashing:
        return
    renames = {name: name + _PLUG_IN_SUFFIX for name in clashing}
    renames |= {name + _BUILT_IN_SUFFIX: name for name in displaced}
    training_renames = {
        old.removeprefix(_TRAINING_PREFIX): new.removeprefix(_TRAINING_PREFIX)
        for old, new in renames.items()
        if old.startswith(_TRAINING_PREFIX)
    }
    sweep["column_types"] = _with_keys_renamed(types, renames)
    for cell in sweep["cells"]:
        cell["train"] = _with_keys_renamed(cell["train"], training_renames)
    for study in sweep["studies"].values():
        study["settings"] = [training_renames.get(name, name) for name in study["settings"]]
    for step in _evaluations(sweep):
        # Title parts and declarations go by the names of settings, which never had the built-in suffix.
        own_renames = {name: renames[name] for name in clashing & step["columns"].keys()}
        step["columns"] = _with_keys_renamed(step["columns"], renames)
        step["parts"] = [(own_renames.get(setting, setting), text) for setting, text in step["parts"]]
        if step["kind"] in sweep["declarations"]:
            _rename_declared_settings(sweep["declarations"][step["kind"]], own_renames)


def _rename_declared_settings(declared: Json, renames: dict[str, str]) -> None:
    for key in ("axes", "heat_map_axes"):
        declared[key] = _with_keys_renamed(declared[key], renames)
    if declared["column_groups"]:
        declared["column_groups"] = [renames.get(name, name) for name in declared["column_groups"]]


def _with_keys_renamed(values: Json, renames: dict[str, str]) -> Json:
    return {renames.get(key, key): value for key, value in values.items()}


# Models


def _add_code_record(config: Json, modules: dict[str, str]) -> None:
    """Add the `code` entry, which identifies a user-defined model's source files, to an old config that lacks it.

    `modules` holds the digests of the Python modules beside the sweep file. All of them are recorded, provided that the
    model is defined in one of them.
    """
    module, is_function, _ = config["architecture"].partition(":")
    stem = module.replace(".", "/")
    is_beside_the_file = f"{stem}.py" in modules or f"{stem}/__init__.py" in modules
    if is_function and is_beside_the_file:
        config.setdefault("code", {"files": modules})


def is_earlier_config(config: Mapping[str, Any]) -> bool:
    """Return whether a model's config.json, as sweep.json holds it, is from a release whose results could be wrong."""
    return "decoding" not in config


def could_be_falsely_certified(config: Mapping[str, Any]) -> bool:
    """Return whether this is a kind of model for which earlier releases could give false certificates.

    Those are the user's own code, a head with one logit, and a windowed ViT with layers of the user's choice.
    """
    has_own_layers = any(key.endswith("_layer") for key in config["model_args"])
    has_windows = config["defence"]["fill"] == "drop"
    return ":" in config["architecture"] or config["num_classes"] == 1 or (has_windows and has_own_layers)


# Manifests


def upgrade_manifest(manifest: Json) -> None:
    """Convert a parsed manifest.json to the current format, in place. Verify its checksum first."""
    manifest["provenance"].setdefault("cell", "")
    manifest["provenance"].setdefault("usage", {"times": [], "readings": {}})


def guess_cell_label(identity: Identity, model: Mapping[str, object]) -> str:
    """Make a label for a stored training or evaluation that has none, from its architecture, strategy and seed."""
    words = [model.get("arch"), identity.get("strategy", {}).get("kind")]
    if "seed" in identity:
        words.append(f"seed={identity['seed']}")
    return " ".join(str(word) for word in words if word)
