"""Converts what earlier releases wrote to today's shape, and says which of their results cannot be trusted.

Maps and manifests are converted as they are read, so no other module knows their older forms. Nothing is written back:
a sweep's map is replaced when the sweep next runs. The conversions work on parsed JSON, before it is validated.

- The first release's maps have no source, declarations, title parts, defences or class names, and its manifests have
  no cell label and no readings of the device's use.
- In both earlier releases, a plug-in could take the name of a built-in evaluation or column, and a user's own model
  had no record of its code.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tasks.core.registry import EVALUATIONS
from tasks.core.settings import pixels
from tasks.core.values import Columns, Identity
from tasks.defences.claims import describe_promise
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
    _reword_promises(_evaluations(sweep))
    _rename_clashing_columns(sweep)
    classes = sweep.setdefault("classes", {})
    for key, model in sweep["models"].items():
        classes.setdefault(key, dict(enumerate(model["config"].get("label_names", ()))))
        _add_code_record(model["config"], sweep["source"]["modules"])


def _evaluations(sweep: Json) -> list[Json]:
    return [step for cell in sweep["cells"] for step in cell["evaluations"]]


def _rename_searches(sweep: Json) -> None:
    """Rename the keys in which a tuning study was called a search."""
    sweep.setdefault("studies", sweep.pop("searches", {}))
    for cell in sweep["cells"]:
        candidate = cell.get("candidate")
        if candidate and "search" in candidate:
            candidate["study"] = candidate.pop("search")


def _unknown_source(name: str) -> Json:
    return {"origin": name, "from_store": "", "written": {}, "ran": {}, "plugins": {}, "modules": {}}


class InstalledDeclarations(Mapping[str, Declarations]):
    """How to present each kind of evaluation's results, from the installed classes, if sweep.json does not say.

    The classes are looked up only when needed, because that imports PyTorch, which the main process of a run and
    `masksweep status` do without.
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
    """Split a first-release title such as certify/39px/6x6 into (setting, text) pairs.

    A defence's title began with its patch and its masks, and a bare percentage was the setting `drop`.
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
    """Infer an evaluation's defence from its columns. The first release had no defence but double masking."""
    if not _has_double_masking_settings(columns):
        return None
    patch = pixels((columns["patch_h"], columns["patch_w"]))
    return {
        "settings": {"patch": patch, "masks": columns["masks"], "fill": columns["fill"]},
        "metric": "certified_accuracy",
    }


def _remove_plug_in_defences(steps: list[Json], read_identities: ReadIdentities) -> None:
    """Leave a certified defence only on the built-in evaluations that certify one.

    Older sweep.json files took any plug-in with `masks`, `patch` and `fill` for double masking, whatever it measured.
    Where a plug-in could have the kind of a built-in evaluation, only the evaluation's manifest tells the two apart.
    """
    defended = [step for step in steps if step.get("defence")]
    ambiguous = {step["id"] for step in defended if step["id"] and step["kind"] in _KINDS_THAT_PLUG_INS_COULD_TAKE}
    identities = read_identities(ambiguous)
    for step in defended:
        if step["kind"] not in _CERTIFYING_KINDS or "plugin" in identities.get(step["id"], {}):
            step["defence"] = None


def _reword_promises(steps: list[Json]) -> None:
    """Put each certificate's promise in today's words, since a report compares defences only if those are equal."""
    for step in steps:
        if step.get("defence"):
            step["defence"]["promise"] = describe_promise(step["defence"]["settings"])


# Columns


def _rename_clashing_columns(sweep: Json) -> None:
    """Give every built-in column its usual name, and move a plug-in's column of that name to NAME_plugin.

    Otherwise a built-in setting would look unset, and a paper's figure could be shown beside another method's result.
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
    """Give a user's own model that has no record of its code the digests of all modules beside its sweep file."""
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
