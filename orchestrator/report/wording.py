"""Formats numbers, labels, lists and file names for a report's tables and figures."""

import re

from tasks.core.hashing import digest_of
from tasks.evaluations.declarations import PERCENT, Axis, Metric

LONGEST_SLUG = 80


def label_with_unit(declared: Metric | Axis) -> str:
    """Return the label of a metric or axis followed by its unit, such as "certified accuracy (%)"."""
    return f"{declared.label} ({declared.unit})" if declared.unit else declared.label


def format_value(value: float, metric: Metric) -> str:
    """Format a metric's value without its unit: a percentage to one decimal place, or else four significant figures."""
    if metric.unit == PERCENT:
        return f"{100 * value:.1f}"
    return f"{value:.4g}" if float(value).is_integer() else f"{value:#.4g}".removesuffix(".")


def format_beside(value: float, metric: Metric, mean: float) -> str:
    """Format a standard deviation or a difference with as many decimals as the mean that it stands beside."""
    shown = format_value(mean, metric)
    if metric.unit == PERCENT or "e" in shown or "." not in shown:
        return format_value(value, metric)
    return f"{value:.{len(shown.partition('.')[2])}f}"


def format_difference(value: float, metric: Metric, mean: float) -> str:
    """Format the difference of a metric's `mean` from another, with its sign unless it rounds to zero."""
    text = format_beside(abs(value), metric, mean)
    if float(text) == 0:
        return text
    return ("+" if value > 0 else "\u2212") + text


def format_p_value(p_value: float) -> str:
    """Format a p-value with two significant figures, or as "<0.001"."""
    return "<0.001" if p_value < 0.001 else f"{p_value:.2g}"


def upper_first(text: str) -> str:
    """Return the text with its first letter in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]


def lower_first(text: str) -> str:
    """Return the text with its first letter in lower case, and the rest unchanged."""
    return text[:1].lower() + text[1:]


def join_with_and(words: list[str]) -> str:
    """Join words as an English list, such as "a, b and c"."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def join_sentences(*sentences: str) -> str:
    """Join sentences with spaces, skipping any that are empty."""
    return " ".join(filter(None, sentences))


def subset_note(shown: int, total: int, what: str) -> str:
    """Return a sentence such as "Showing 8 of 20 classes.", or an empty string if nothing was left out."""
    return f"Showing {shown:,} of {total:,} {what}." if shown < total else ""


def slug(text: str) -> str:
    """Turn text into a short file name of lower-case ASCII letters, digits and hyphens."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:LONGEST_SLUG] or "x"


def distinct_slug(text: str) -> str:
    """Turn text into a short ASCII file name, adding a hash if the text is long or not ASCII, to avoid collisions."""
    if text.isascii() and len(text) <= LONGEST_SLUG:
        return slug(text)
    return f"{slug(text)}-{digest_of(text)[:6]}"
