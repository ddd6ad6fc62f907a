# The Greedy Cutout paper's three model families, on its five data sets. For a GPU cluster.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
published: greedy-cutout
datasets:
  - imagenette
  - {name: imagenet, path: data/imagenet, train: {batch_size: 128}}
  - cifar10
  - cifar100
  - svhn
models:
  - {name: resnetv2, arch: resnetv2_50x1_bit.goog_distilled_in1k}
  - {name: vit-b, arch: vit_base_patch16_224.augreg_in21k_ft_in1k}
  - {name: convnext-t, arch: convnext_tiny.fb_in22k_ft_in1k}
strategies: [cutout, gutout, rand, greedy]
train: {precision: mixed}
evaluations:
  - {kind: certify, masks: [3, 6]}
