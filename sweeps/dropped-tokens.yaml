# Filled against dropped masks, for a ViT-B as it was published. No training.
# Put ImageNet images in synset folders at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - {name: imagenet, path: data/imagenet}
models:
  - {name: vit-b, arch: google/vit-base-patch16-224}
evaluations:
  - {kind: certify, patch: 32px, masks: 3, fill: [mean, drop]}
