# Certify the published ViT-B twice: with its masked pixels filled, and with its masked tokens dropped. No training.
# Put ImageNet images in synset folders at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - {name: imagenet, path: data/imagenet}
models:
  - name: vit-b
    arch: google/vit-base-patch16-224
    preprocess: {crop: 90%, resize: short_side, interpolation: bicubic}  # timm's transform for these weights
evaluations:
  - {kind: certify, patch: 32px, masks: 3, fill: [mean, drop]}
