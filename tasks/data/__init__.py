"""Data sets: finding their images and labels on disk, choosing which to use, and decoding them for a model."""
