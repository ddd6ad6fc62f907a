# Compare remembered search with Greedy Cutout on part of CIFAR-10, with ResNet-18 at 64 px. Sized for two cores.
datasets:
  - {name: cifar10, limit: {train: 1000, eval: 1000}}
models:
  - {name: resnet18, arch: resnet18.a1_in1k, image_size: 64}
strategies:
  - plain
  - rand
  - greedy_3x3
  - greedy
  - worst_random  # the control: recall without its memory
  - recall
  # These get about as much compute as greedy's 4 epochs. recall-digits explains how the epochs were chosen.
  - {name: rand-long, kind: rand, train: {epochs: 21}}
  - {name: greedy_3x3-long, kind: greedy_3x3, train: {epochs: 7}}
  - {name: worst_random-long, kind: worst_random, train: {epochs: 8}}
  - {name: recall-long, kind: recall, train: {epochs: 8}}
patch: 10px
train: {unmasked_epochs: 3, epochs: 4, optimizer: adamw, lr: 1e-3, schedule: one_cycle}
evaluations:
  - {kind: certify, masks: 3}
