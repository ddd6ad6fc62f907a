# Filled against dropped masks, for a ViT-B as it was published. No training.
# Put ImageNet images in synset folders at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - {name: imagenet, path: data/imagenet}
models:
  - name: vit-b
    arch: google/vit-base-patch16-224
    preprocess: {crop: 90%, resize: short_side, interpolation: bicubic}  # timm's transform for these weights
evaluations:
  - {kind: certify, patch: 32px, masks: 3, fill: [mean, drop]}
