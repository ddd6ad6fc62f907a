# Three ways to train a tiny ViT on handwritten digits, each certified. No downloads.
# It certifies less at 6x6 than at 3x3, since 8 epochs leave it too weak for all 666 views. See demo, or try train.epochs=40.
datasets: [digits]
models:
  - name: tiny-vit
    arch: vit_tiny_patch16_224
    weights: random
    image_size: 32
    args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}
strategies: [plain, rand, greedy]
patch: 5px
train: {unmasked_epochs: 15, epochs: 8, optimizer: adamw, lr: 2e-3, schedule: one_cycle}
evaluations:
  - {kind: certify, masks: [3, 6]}
