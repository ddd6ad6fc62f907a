"""Bringing the map of a sweep that an older release ran up to date, and saying what cannot be vouched for."""

from dataclasses import replace

from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import CellRecord, EvaluationRecord, SavableModel, SweepMap
from tasks.evaluations import undeclared


def upgraded(sweep: SweepMap, states: list[CellState]) -> tuple[SweepMap, list[CellState]]:
    """The map and its cells' states, with what older maps lack filled in and what they guessed wrongly taken out."""

    def step_of(step: EvaluationRecord, state: CellState) -> EvaluationRecord:
        if sweep.declarations is None:  # it has only titles and columns
            parts, defence = undeclared.parts_of(step.shown, step.columns), undeclared.defence_of(step.columns)
            step = replace(step, parts=parts, defence=defence)
        manifest = state.manifests.get(step.id or "")
        if step.defence and not undeclared.can_certify(step.kind, manifest.identity if manifest else None):
            return replace(step, defence=None)
        return step

    states = [
        replace(state, record=replace(state.record, evaluations=[step_of(s, state) for s in state.record.evaluations]))
        for state in states
    ]
    models = {key: _with_code(saved, sweep) for key, saved in sweep.models.items()}
    return replace(sweep, cells=[state.record for state in states], models=models), states


def _with_code(saved: SavableModel, sweep: SweepMap) -> SavableModel:
    """A map without a record of a model's code has the digests of all the modules beside its sweep file."""
    module, is_function, _ = saved["config"]["architecture"].partition(":")
    modules, stem = sweep.source.modules if sweep.source else {}, module.replace(".", "/")
    if is_function and "code" not in saved["config"] and {f"{stem}.py", f"{stem}/__init__.py"} & modules.keys():
        return saved | {"config": saved["config"] | {"code": {"files": modules}}}
    return saved


def doubts_about(sweep: SweepMap) -> list[str]:
    """A warning for a map from a release whose results could be wrong. Only planning can tell which were."""
    if all("decoding" in saved["config"] for saved in sweep.models.values()):
        return []
    return [
        "an earlier release made these results, and some could be wrong, as CHANGELOG.md lists. Run the sweep again: "
        "only the steps that were affected are redone."
    ]


def may_be_falsely_certified(sweep: SweepMap, cell: CellRecord) -> bool:
    """Whether an earlier release certified a kind of model whose certificates it could get wrong."""
    if cell.model_key not in sweep.models or not doubts_about(sweep):
        return False
    config = sweep.models[cell.model_key]["config"]
    has_own_layers = any(key.endswith("_layer") for key in config["model_args"])
    has_windows = config["defence"]["fill"] == "drop"
    return ":" in config["architecture"] or config["num_classes"] == 1 or (has_windows and has_own_layers)
