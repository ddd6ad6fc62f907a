# "Intriguing Properties of Vision Transformers", appendix C: feature drop, Tables 6 and 7.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875, interpolation: bilinear}  # the paper resizes to 256 and crops 224 for every model
published: vit-occlusion
models:
  - name: vit-l  # the paper's original ViT-L; timm's current tags have other weights
    arch: vit_large_patch16_224
    weights: https://github.com/rwightman/pytorch-image-models/releases/download/v0.1-vitjx/jx_vit_large_p16_224-4ee7a4dc.pth
  - {name: deit-b, arch: deit_base_patch16_224.fb_in1k}
  - {name: resnet50, arch: resnet50.tv_in1k}
evaluations:
  - feature_drop  # 25%, 50% and 75%, at blocks 1, 3 ... 11 or at the five sites of the ResNet
