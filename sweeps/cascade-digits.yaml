# Compare the cascade's thresholds with plain double masking, on held-out digits. No downloads.
datasets: [{name: digits, holdout: 20%}]
models:
  - name: tiny-resnet
    arch: resnet10t
    weights: random
    image_size: 32
    args: {channels: [16, 24, 32, 48], stem_width: 16}
strategies: [greedy]
patch: 5px
train: {unmasked_epochs: 3, epochs: 5, optimizer: adamw, lr: 8e-3, schedule: one_cycle}
evaluations:
  - {kind: certify, masks: [3, 6]}
  - {kind: certify, masks: 6, cascade: [0.5, 0.7, 0.8, 0.9, 0.95, 0.99]}
