"""Defences against adversarial patches: sets of masks, and rules that turn masked predictions into certificates."""
