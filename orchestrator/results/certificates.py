"""The defences that a cell has certified, each with its certified accuracy and the conditions of that figure."""

from typing import Any

from orchestrator.store.selection import select_certification
from orchestrator.store.states import CellState
from orchestrator.store.steps import Manifest
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.core.errors import InputError
from tasks.defences.claims import BROKEN_CERTIFICATE, Claim, best_first, kind_of, with_claim
from tasks.evaluations.declarations import PERCENT

HALF_PRECISION = "That is empirical: it was measured in mixed precision, and the saved model runs in float32."
OWN_RULE = "The defence is a plug-in, so the certificates are only as sound as its own rule."
CHOSEN_ON_THEM = "Tuning chose among its candidates on those very images, so the figure may be too high."
NOT_CHECKED_AGAIN = "An earlier release measured it, and the sweep has not been run since to check that it holds."


def certificates_of(sweep: SweepMap, state: CellState, evaluation: str | None = None) -> list[Claim]:
    """Return the certified defences of a cell's model, each with a statement of its certified accuracy.

    If the selector `evaluation` is given, only the defence that it matches is returned. Certificates that an earlier
    masksweep release may have got wrong are left out, and so are those of a kind of defence that an attack has broken.
    Those on other datasets count only if there is none on the cell's own.
    """
    finished = [] if sweep.may_be_falsely_certified(state.record) else state.finished_evaluations()
    broken = _broken_defences(state)
    steps = []
    certificates = {}
    for step, manifest in finished:
        if step.defence and step.defence.metric in manifest.metrics and kind_of(step.defence.settings) not in broken:
            steps.append(step)
            certificates[step.id] = _certificate(sweep, state, step, manifest)
    if evaluation is not None:
        if broken and not steps:
            raise InputError(f"{state.record.label} has no certificate to save. {state.cause}")
        steps = [select_certification(steps, evaluation)]
    steps = [step for step in steps if not step.dataset] or steps
    return [certificates[step.id] for step in steps]


def _broken_defences(state: CellState) -> set[str]:
    """Return the kinds of defence of which an attack on this cell's model has broken a certificate."""
    return {
        kind_of(step.defence.settings)
        for step in state.record.evaluations
        if step.defence and BROKEN_CERTIFICATE in state.failures.get(step.id or "", "")
    }


def config_with_best_certificate(sweep: SweepMap, state: CellState) -> dict[str, Any]:
    """Return the config.json of a cell's model, with the defence that `save-model` chooses when given no options."""
    certificates = best_first(certificates_of(sweep, state))
    config = sweep.models[state.record.model_key]["config"]
    return with_claim(config, certificates[0] if certificates else None)


def _certificate(sweep: SweepMap, state: CellState, step: EvaluationRecord, manifest: Manifest) -> Claim:
    """State a finished certification's accuracy in words, followed by every condition that it holds under."""
    defence = step.defence
    assert defence is not None
    declared = sweep.declarations[step.kind]
    metrics = manifest.metrics
    headline = metrics[defence.metric]

    images = f"{headline['n']:,} images of {state.record.dataset_of(step)}"
    split = state.record.split_of(step)
    if split not in (None, "all"):
        images += f" ({split})"
    sentences = [
        f"{declared.metric(defence.metric).label.capitalize()}: {headline['value']:.1%}.",
        f"That is the share of {images} that are {defence.promise}.",
    ]
    other_shares = [
        f"{declared.metric(name).label} {metrics[name]['value']:.1%}"
        for name in declared.in_order(metrics)
        if name != defence.metric and declared.metric(name).unit == PERCENT
    ]
    if other_shares:
        sentences.append(f"On the same images: {', '.join(other_shares)}.")
    is_empirical = step.columns.get("precision") == "mixed"
    if is_empirical:
        sentences.append(HALF_PRECISION)
    code = sweep.defence_code.get(kind_of(defence.settings))
    if code:
        sentences.append(OWN_RULE)
    if state.record.candidate:
        sentences.append(CHOSEN_ON_THEM)
    if manifest.result["skipped"]:
        sentences.append(f"Unreadable images that were left out: {manifest.result['skipped']:,}.")
    if sweep.doubts:
        sentences.append(NOT_CHECKED_AGAIN)
    sentences += [*sweep.notes_on(state.record), *step.notes]
    probe = manifest.result.get("probe")
    return Claim(defence.settings, headline["value"], sentences, is_empirical, probe, defence.preference, code)
