# Is remembered search as good as Greedy Cutout? Five strategies on digits, at equal epochs and equal compute.
datasets: [digits]
models:
  - name: tiny-vit
    arch: vit_tiny_patch16_224
    weights: random
    image_size: 32
    args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}
strategies:
  - rand
  - greedy_3x3
  - greedy
  - worst_random  # the control: recall without its memory
  - recall
  # These get about as much compute as greedy's 8 epochs. Counting forward passes and timing a CPU give slightly
  # different budgets. The rivals get the larger one, and recall and its control get the smaller.
  - {name: rand-long, kind: rand, train: {epochs: 43}}
  - {name: greedy_3x3-long, kind: greedy_3x3, train: {epochs: 13}}
  - {name: worst_random-long, kind: worst_random, train: {epochs: 17}}
  - {name: recall-long, kind: recall, train: {epochs: 17}}
seeds: [0, 1, 2]
patch: 5px
train: {unmasked_epochs: 15, epochs: 8, optimizer: adamw, lr: 2e-3, schedule: one_cycle}
evaluations:
  - {kind: certify, masks: [3, 6]}
