# Occlusion paper, appendix C: feature drop, Tables 6 and 7.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875}  # the paper resizes to 256 and crops 224 for every model
published: vit-occlusion
models:
  - {name: vit-l, arch: vit_large_patch16_224.augreg_in21k_ft_in1k}
  - {name: deit-b, arch: deit_base_patch16_224.fb_in1k}
  - {name: resnet50, arch: resnet50.tv_in1k}
evaluations:
  - feature_drop  # 25%, 50% and 75%, at blocks 1, 3 ... 11 or at the five sites of the ResNet
