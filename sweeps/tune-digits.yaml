# Tune the learning rate of three strategies on a holdout, then certify each winner on the test split. No downloads.
datasets: [{name: digits, holdout: 15%}]
models:
  - name: tiny-vit
    arch: vit_tiny_patch16_224
    weights: random
    image_size: 32
    args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}
strategies: [cutout, rand, greedy_3x3]
patch: 5px
train:
  unmasked_epochs: 30  # with a fixed learning rate, so that all candidates share one run of these epochs
  unmasked_lr: 2e-3
  epochs: 9
  optimizer: adamw
  schedule: cosine
  warmup_epochs: 1
  clip_grad: 1
  lr: {loguniform: [1e-4, 1e-2]}
tune:
  by: {kind: certify, masks: 3, metric: certified_accuracy}
  trials: 8
evaluations:
  - {kind: certify, masks: 3}
