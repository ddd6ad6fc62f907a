# Does training with masks help against occlusion? This sweep shares its trainings with quickstart. No downloads.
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
  - {kind: patch_drop, grid: [4, 8], repeats: 3}
  - {kind: pixel_drop, repeats: 3}
  - {kind: feature_drop, repeats: 3}
  - {kind: shuffle, grid: [1, 2, 4], repeats: 3}
  - attention
