# "Intriguing Properties of Vision Transformers", appendix D: Swin and RegNetY under three kinds of PatchDrop.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875, interpolation: bilinear}  # the paper resizes to 256 and crops 224 for every model
models:
  - {name: resnet50, arch: resnet50.tv_in1k}
  - {name: deit-t, arch: deit_tiny_patch16_224.fb_in1k}
  - {name: swin-t, arch: swin_tiny_patch4_window7_224.ms_in1k}
  - {name: swin-s, arch: swin_small_patch4_window7_224.ms_in1k}
  - {name: swin-b, arch: swin_base_patch4_window7_224.ms_in22k_ft_in1k}
  - {name: regnety-4g, arch: regnety_040.pycls_in1k}
  - {name: regnety-8g, arch: regnety_080.pycls_in1k}
  - {name: regnety-16g, arch: regnety_160.pycls_in1k}
evaluations: [patch_drop, salient_drop]
