"""Data sets: where they are, what is in them, and how images reach a model."""
