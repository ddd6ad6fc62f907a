# Table A1 of the Greedy Cutout paper: 5 data sets x 8 strategies on ViT-B/16. For a GPU cluster.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
published: greedy-cutout
datasets:
  - imagenette
  - {name: imagenet, path: data/imagenet, train: {batch_size: 128}}
  - cifar10
  - cifar100
  - svhn
models:
  - {name: vit-b, arch: vit_base_patch16_224.augreg_in21k_ft_in1k}
strategies: [rand_3x3, rand_6x6, rand, grid_3x3, grid_6x6, greedy_3x3, greedy_6x6, greedy]
train: {precision: mixed}
evaluations:
  - {kind: certify, masks: [3, 6]}
exclude:  # the paper has no results for these
  - {strategy: grid_6x6, dataset: [imagenet, cifar10, cifar100]}
