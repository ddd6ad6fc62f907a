"""Reads a sweep's results out of the store, as tables, certificates and saved models."""
