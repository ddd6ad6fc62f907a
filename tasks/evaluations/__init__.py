"""Evaluations, which measure a model on a data set. Each kind is one class that also declares its settings."""
