# Certify SigLIP as a zero-shot classifier of CIFAR-10, with masks filled and dropped. It needs no training.
datasets:
  - {name: cifar10, limit: 100}
models:
  - {name: siglip, arch: google/siglip-base-patch16-224, zero_shot: "a photo of a {}."}
patch: 32px
evaluations:
  - {kind: certify, masks: 3, fill: [mean, drop]}
