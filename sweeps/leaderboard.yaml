# Compare every defence on ImageNet against a 2% patch, starting from one ViT-B. For a GPU cluster.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - {name: imagenet, path: data/imagenet}
models:
  - &vit {name: vit-b, arch: vit_base_patch16_224.augreg_in21k_ft_in1k}
  - {<<: *vit, name: windows-3, windows: 14x2, local_blocks: 3}
  - {<<: *vit, name: windows-12, windows: 14x2}
strategies:
  - cutout
  - greedy
  - {name: greedy-drop, kind: greedy, train: {fill: drop}}
  # The winner of beat-greedy, with the passes of greedy's 10 epochs: 32 for each of 1.28 million images in each.
  - {name: recall-margin, kind: recall, train: {margin: 3, passes: 4.1e8}}
  - {name: band, band: 19, train: {fill: drop}}
  - rand_6x6
  - grid_6x6
exclude:
  - {model: vit-b, strategy: [rand_6x6, grid_6x6]}
  - {model: [windows-3, windows-12], strategy: [cutout, greedy, greedy-drop, recall-margin, band]}
patch: 2%
train: {batch_size: 128, precision: mixed}
evaluations:
  - {kind: certify, masks: 6, fill: [mean, drop], inference: [majority, challenger]}
  - {kind: detect, masks: 6, fill: [mean, drop], rule: [minority_reports, hicert], threshold: [0.5, 0.8]}
  - {kind: smooth, band: 19, stride: 10, fill: drop}
