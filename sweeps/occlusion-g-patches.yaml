# "Intriguing Properties of Vision Transformers", appendix G: three kinds of PatchDrop, and adversarial patches.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875, interpolation: bilinear}  # the paper resizes to 256 and crops 224 for every model
    limit: {train: 2000}
models:
  - {name: resnet50, arch: resnet50.tv_in1k}
  - {name: deit-t, arch: deit_tiny_patch16_224.fb_in1k}
  - {name: deit-s, arch: deit_small_patch16_224.fb_in1k}
  - {name: deit-b, arch: deit_base_patch16_224.fb_in1k}
patch: 5%
evaluations:
  - {kind: patch_drop, drop: 50%}
  - {kind: salient_drop, drop: 50%}
  - {kind: adversarial_patch, masks: 3}
