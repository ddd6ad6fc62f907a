"""Training with masks: the strategies that choose them, the training settings, and the loop on one or many replicas.

Start at `loop.Training`. For each batch, a `base.Strategy` chooses the masks, `backward.Backward` computes the
gradients, and a `team.Team` adds them up over the replicas.
"""
