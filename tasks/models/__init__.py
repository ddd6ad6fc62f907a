"""Model loading: from an architecture's name or a checkpoint to a PyTorch module that is set up for a data set.

`inspection.inspect_model` turns a sweep file's `Model` entry into a `ModelInfo` while the sweep is planned.
`setup.set_up_model` then matches the model's head and preprocessing to a data set, and `ModelInfo.build` creates the
module on a worker.
"""
