# "Intriguing Properties of Vision Transformers", appendix E: shape-biased models under PatchDrop and shuffling.
# Put the checkpoints that were trained on Stylized ImageNet under checkpoints/.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875, interpolation: bilinear}  # the paper resizes to 256 and crops 224 for every model
models:
  - {name: resnet50-sin, arch: resnet50.tv_in1k, weights: checkpoints/resnet50_sin.pth, use_ema: false}
  - {name: deit-t-sin, arch: deit_tiny_patch16_224, weights: checkpoints/deit_t_sin.pth, use_ema: false}
  - {name: deit-s-sin, arch: deit_small_patch16_224, weights: checkpoints/deit_s_sin.pth, use_ema: false}
evaluations: [patch_drop, shuffle]
