"""Builds the JSON Schema with which editors check and complete sweep files.

The schema is generated from the settings classes, so it always matches what masksweep accepts.
"""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema, create_model

from orchestrator.sweep.parents import ParentCell
from orchestrator.sweep.resources import Resources
from orchestrator.sweep.setting_space import RANGES, numeric_settings
from orchestrator.sweep.tune_section import Tune
from tasks.core.registry import DATASETS, EVALUATIONS, STRATEGIES, Registry
from tasks.core.settings import Settings
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.evaluations.defence_settings import WithDefence
from tasks.evaluations.published_results import PUBLISHED
from tasks.models.model import Model
from tasks.training.recipe import Recipe

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_PATCH: Schema = {
    "type": "string",
    "description": "The patch size, as a share of the input's area (3%) or in pixels (39px, 16x64px).",
}
_TRAIN: Schema = {"$ref": "#/$defs/train"}
_PREPROCESS: Schema = {"$ref": "#/$defs/preprocess"}

_OTHER_DATASETS: Schema = {"$ref": "#/$defs/other_datasets"}


def _one_or_list(schema: Schema) -> Schema:
    described = {"description": schema["description"]} if "description" in schema else {}
    return {"anyOf": [schema, {"type": "array", "items": schema}], **described}


def _object(properties: Schema, closed: bool = True) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": not closed}


def _built_in(registry: Registry) -> dict[str, type[Settings]]:
    return {kind: cls for kind, cls in sorted(registry.all().items()) if "plugin" not in cls.code()}


def _names(registry: Registry) -> Schema:
    """Return a schema that suggests a registry's built-in names, but accepts any text, which may name a plug-in."""
    return {"anyOf": [{"enum": list(_built_in(registry))}, _TEXT]}


def _fields(cls: type[Settings], definitions: Schema, allow_lists: bool = False) -> Schema:
    """Return the schema of each field of a settings class, and add the types that they refer to to `definitions`."""
    keys: dict[str, Any] = {key: (field.annotation, field) for key, field in cls.setting_fields().items()}
    held = cls.held_components() if issubclass(cls, WithDefence) else {}
    for key, registry in held.items():
        written = {"anyOf": [_names(registry), {"type": "object", "required": ["kind"]}]}
        own = cls.model_fields[key]
        keys[key] = Annotated[Any, WithJsonSchema(written)], Field(own.default, description=own.description)
    schema = create_model(cls.__name__, **keys).model_json_schema()
    definitions.update(schema.get("$defs", {}))
    fields = {}
    for key, field in schema["properties"].items():
        untitled = {keyword: value for keyword, value in field.items() if keyword != "title"}
        fields[key] = _one_or_list(untitled) if allow_lists else untitled
    return fields


def _define_train(definitions: Schema) -> None:
    """Add the schema of a `train:` section, whose numbers may also be lists or tuning ranges, to `definitions`."""
    recipe = _fields(Recipe, definitions, allow_lists=True)
    for key in numeric_settings(Recipe):
        recipe[key]["anyOf"].append({"$ref": "#/$defs/range"})
    ends = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    description = "A range from which tuning draws values. The sweep must have tune."
    definitions["range"] = _object(dict.fromkeys(RANGES, ends)) | {"description": description}
    definitions["train"] = _object(recipe | {"patch": _one_or_list(_PATCH)})


def _evaluation(definitions: Schema) -> Schema:
    """Return the schema of one entry under `evaluations:`, whose allowed settings depend on its kind."""
    rules = [
        {
            "if": {"properties": {"kind": {"const": kind}}},
            "then": _object({"kind": _TEXT, "dataset": _OTHER_DATASETS} | _fields(cls, definitions, allow_lists=True)),
        }
        for kind, cls in _built_in(EVALUATIONS).items()
    ]
    return _object({"kind": _names(EVALUATIONS)}, closed=False) | {"required": ["kind"], "allOf": rules}


def json_schema() -> Schema:
    """Return the JSON Schema of a sweep file."""
    definitions: Schema = {}
    _define_train(definitions)
    model = _fields(Model, definitions)
    parent = _object(_fields(ParentCell, definitions)) | {"required": ["sweep"]}
    model["args"]["description"] += " {grid: [...]} sweeps one of them."
    model["weights"] = {"anyOf": [model["weights"], parent]}
    definitions["preprocess"] = _object(_fields(Preprocess, definitions))
    evaluation = _evaluation(definitions)
    criterion = _object({"kind": _names(EVALUATIONS), "metric": _TEXT}, closed=False) | {"required": ["kind"]}
    entry = {"name": _TEXT, "patch": _PATCH, "preprocess": _PREPROCESS, "train": _TRAIN}
    dataset = _object(entry | {"kind": _names(DATASETS)} | _fields(Dataset, definitions), closed=False)
    other = {"anyOf": [_names(DATASETS), dataset, {"type": "null"}], "description": "Another dataset to evaluate on."}
    definitions["other_datasets"] = _one_or_list(other)
    strategy = _object({"name": _TEXT, "kind": _names(STRATEGIES), "train": _TRAIN}, closed=False)
    exclusion = _object(
        {key: _one_or_list({"type": ["string", "integer"]}) for key in ("dataset", "model", "strategy", "seed")}
    )
    properties = {
        "name": _TEXT,
        "datasets": _one_or_list({"anyOf": [_names(DATASETS), dataset]}),
        "models": _one_or_list({"anyOf": [_TEXT, _object(entry | model)]}),
        "strategies": _one_or_list({"anyOf": [_names(STRATEGIES), strategy]}),
        "seeds": _one_or_list({"type": "integer", "minimum": 0}),
        "patch": _PATCH,
        "preprocess": _PREPROCESS,
        "train": _TRAIN,
        "tune": _object(_fields(Tune, definitions) | {"by": {"anyOf": [_names(EVALUATIONS), criterion]}}),
        "evaluations": _one_or_list({"anyOf": [_names(EVALUATIONS), evaluation]}),
        "exclude": _one_or_list(exclusion),
        "resources": _object(_fields(Resources, definitions)),
        "plugins": _one_or_list(_TEXT),
        "published": {"enum": list(PUBLISHED)},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "masksweep sweep file",
        **_object(properties),
        "required": ["datasets", "models"],
        "patternProperties": {"^x-": {}},
        "$defs": definitions,
    }
