"""Defences: mask sets, and the rules that turn views into a prediction and a verdict."""
