# Train a tiny ViT on handwritten digits in three ways, and certify each against a 5 px patch. No downloads.
# After 8 epochs the model is too weak for all 666 views of the 6x6 masks, so it certifies less there than at 3x3.
# For a stronger model, pass train.epochs=40 or run demo.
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
