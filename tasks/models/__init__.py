"""Models: from a name or a checkpoint to a module and its preprocessing."""
