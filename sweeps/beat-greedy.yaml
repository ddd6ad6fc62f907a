# Can anything beat Greedy Cutout at equal compute? Three tuned strategies, with and without a margin. For two cores.
# To use CIFAR-10 images that you already have, pass datasets.cifar10.path=...
datasets:
  - {name: digits, holdout: 15%, train: {passes: 2e5, unmasked_epochs: 3}}
  - {name: cifar10, holdout: 10%, limit: {train: 4500, eval: 1000}, train: {passes: 4e5, unmasked_epochs: 5}}
models:
  - name: tiny-resnet
    arch: resnet10t
    weights: random
    image_size: 32
    args: {channels: [16, 24, 32, 48], stem_width: 16}
strategies:
  - greedy
  - recall
  - rand
  - {name: greedy-margin, kind: greedy, train: {margin: 3}}
  - {name: recall-margin, kind: recall, train: {margin: 3}}
  - {name: rand-margin, kind: rand, train: {margin: 3}}
seeds: [0, 1, 2]
patch: 5px
train: {unmasked_lr: 8e-3, optimizer: adamw, schedule: one_cycle, lr: [2e-3, 6e-3, 2e-2, 6e-2]}
tune:
  by: {kind: certify, masks: 3}
  scheduler: none  # every strategy gets the same tuning, and a second run finds the same winners
evaluations:
  - {kind: certify, masks: [3, 6]}
