"""Patch attacks: the model under attack, the methods that search for a patch, and the ways of pasting one.

The evaluations `attack` and `adversarial_patch` put these parts together, and audit any certificates.
"""
