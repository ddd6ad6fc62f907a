"""Reads and validates a sweep file, and expands it into its grid of cells."""
