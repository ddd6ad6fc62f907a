"""Evaluations: one class for each kind, beside its settings."""
