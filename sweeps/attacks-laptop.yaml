# Attack a tiny ViT on handwritten digits: bare, behind lgs, after adversarial training, and behind double masking.
datasets: [digits]
models:
  - name: tiny-vit
    arch: vit_tiny_patch16_224
    weights: random
    image_size: 32
    args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}
strategies: [plain, adversarial, recall]
patch: 5px
train: {unmasked_epochs: 15, epochs: 15, optimizer: adamw, lr: 2e-3, schedule: one_cycle}
evaluations:
  - {kind: attack, defence: [none, lgs, {kind: certify, masks: 3}], starts: 20}
