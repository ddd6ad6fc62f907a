# Greedy Cutout against its cheaper rivals on CIFAR-10 with ViT-B/16, sized for one GPU and an afternoon.
# It needs about 10 million forward passes in half precision, and at most 4 million in float32.
# `masksweep plan cifar10-one-gpu --measure` estimates the time on your card.
datasets:
  - {name: cifar10, limit: {train: 25000, eval: 2000}}
models:
  - {name: vit-b, arch: vit_base_patch16_224.augreg_in21k_ft_in1k}
strategies: [cutout, rand, greedy]
train: {precision: mixed}
evaluations:
  - {kind: certify, masks: [3, 6]}
