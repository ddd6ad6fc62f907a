"""The sweep file's JSON Schema, for editors. It is built from the settings classes, so it cannot drift."""

from typing import Any

from orchestrator.sweep.parents import ParentCell
from orchestrator.sweep.recipes import RANGES, numeric_settings
from orchestrator.sweep.resources import Resources
from orchestrator.sweep.tuning import Tune
from tasks.core.registry import DATASETS, EVALUATIONS, STRATEGIES, Registry
from tasks.core.settings import Settings
from tasks.data.dataset import Dataset
from tasks.data.preprocess import Preprocess
from tasks.evaluations.published import PUBLISHED
from tasks.models.model import Model
from tasks.training.recipe import Recipe

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}


def _one_or_list(schema: Schema) -> Schema:
    described = {"description": schema["description"]} if "description" in schema else {}
    return {"anyOf": [schema, {"type": "array", "items": schema}], **described}


def _object(properties: Schema, closed: bool = True) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": not closed}


def _names(registry: Registry) -> Schema:
    """Suggests the built-in names, and allows those of plug-ins."""
    return {"anyOf": [{"enum": sorted(k for k, cls in registry.all().items() if "plugin" not in cls.code())}, _TEXT]}


def json_schema() -> Schema:
    definitions: Schema = {}

    def fields(cls: type[Settings], axes: bool = False) -> Schema:
        schema = cls.model_json_schema()
        definitions.update(schema.get("$defs", {}))
        plain = {key: {k: v for k, v in value.items() if k != "title"} for key, value in schema["properties"].items()}
        return {key: _one_or_list(value) if axes else value for key, value in plain.items()}

    patch = {"type": "string", "description": "A share of the input (3%), or pixels (39px, 16x64px)."}
    ends = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    recipe = fields(Recipe, axes=True)
    for key in numeric_settings():
        recipe[key]["anyOf"].append({"$ref": "#/$defs/range"})
    definitions["range"] = _object(dict.fromkeys(RANGES, ends)) | {"description": "Only with tune."}
    definitions["train"] = _object(recipe | {"patch": _one_or_list(patch)})
    model = fields(Model)
    model["weights"] = {"anyOf": [model["weights"], _object(fields(ParentCell)) | {"required": ["sweep"]}]}
    by = _object({"kind": _names(EVALUATIONS), "metric": _TEXT}, closed=False) | {"required": ["kind"]}
    definitions["preprocess"] = _object(fields(Preprocess))
    train = {"train": {"$ref": "#/$defs/train"}}
    shared = {"name": _TEXT, "patch": patch, "preprocess": {"$ref": "#/$defs/preprocess"}} | train
    evaluation = _object({"kind": _names(EVALUATIONS)}, closed=False) | {
        "required": ["kind"],
        "allOf": [
            {"if": {"properties": {"kind": {"const": kind}}}, "then": _object({"kind": _TEXT} | fields(cls, axes=True))}
            for kind, cls in sorted(EVALUATIONS.all().items())
            if "plugin" not in cls.code()
        ],
    }
    dataset = _object(shared | {"kind": _names(DATASETS)} | fields(Dataset), closed=False)
    strategy = _object({"name": _TEXT, "kind": _names(STRATEGIES)} | train, closed=False)
    rule = _object(
        {key: _one_or_list({"type": ["string", "integer"]}) for key in ("dataset", "model", "strategy", "seed")}
    )
    properties = {
        "name": _TEXT,
        "datasets": _one_or_list({"anyOf": [_names(DATASETS), dataset]}),
        "models": _one_or_list({"anyOf": [_TEXT, _object(shared | model)]}),
        "strategies": _one_or_list({"anyOf": [_names(STRATEGIES), strategy]}),
        "seeds": _one_or_list({"type": "integer", "minimum": 0}),
        "patch": patch,
        "preprocess": shared["preprocess"],
        **train,
        "tune": _object(fields(Tune) | {"by": {"anyOf": [_names(EVALUATIONS), by]}}),
        "evaluations": _one_or_list({"anyOf": [_names(EVALUATIONS), evaluation]}),
        "exclude": _one_or_list(rule),
        "resources": _object(fields(Resources)),
        "plugins": _one_or_list(_TEXT),
        "published": {"enum": list(PUBLISHED)},
    }
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "masksweep sweep file"}
    return (
        header
        | _object(properties)
        | {"required": ["datasets", "models"], "patternProperties": {"^x-": {}}, "$defs": definitions}
    )
