# Compare every defence on handwritten digits, using one tiny ViT with 4x8 tokens. No downloads.
datasets: [digits]
models:
  - &vit
    name: vit
    arch: vit_tiny_patch16_224
    weights: random
    image_size: 32
    args: {patch_size: [8, 4], embed_dim: 48, depth: 3, num_heads: 2, mlp_ratio: 2}
  - {<<: *vit, name: windows, windows: 4x1}  # the same ViT with eight windows, one per column of tokens
strategies:
  - rand_6x6
  - gutout
  - greedy
  - {name: rand_6x6-drop, kind: rand_6x6, train: {fill: drop}}
  - {name: greedy_6x6-drop, kind: greedy_6x6, train: {fill: drop}}
  - {name: band, band: 8, train: {fill: drop}}
  - grid_6x6
exclude:
  - {model: vit, strategy: grid_6x6}
  - {model: windows, strategy: [gutout, greedy, rand_6x6-drop, greedy_6x6-drop, band]}
patch: 5px
train: {unmasked_epochs: 15, epochs: 15, optimizer: adamw, lr: 3e-3, schedule: one_cycle}
evaluations:
  - {kind: certify, fill: [mean, drop]}
  - {kind: certify, fill: drop, inference: challenger}
  - {kind: smooth, band: 8, fill: drop}
  - {kind: detect, rule: [minority_reports, hicert], threshold: 0.8}
  - {kind: certify, masks: 3, patch: 2px, patches: 2}
  - {kind: certify, masks: 4, patch: 1%, shape: any}
