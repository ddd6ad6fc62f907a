"""Models: from a name or a checkpoint to a module that is set up for a data set."""
