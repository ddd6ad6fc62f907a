"""The terminal: text, progress and signals."""
