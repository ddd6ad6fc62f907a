# Train a tiny ResNet on handwritten digits in three ways, and certify each against a 5 px patch. No downloads.
datasets: [digits]
models:
  - name: tiny-resnet
    arch: resnet10t
    weights: random
    image_size: 32
    args: {channels: [16, 24, 32, 48], stem_width: 16}
strategies: [plain, rand, greedy]
patch: 5px
train: {unmasked_epochs: 3, epochs: 5, optimizer: adamw, lr: 8e-3, schedule: one_cycle}
evaluations:
  - {kind: certify, masks: [3, 6]}
