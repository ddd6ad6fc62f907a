# "Intriguing Properties of Vision Transformers", appendix B: random PixelDrop, and 50% PatchDrop by grid size.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875, interpolation: bilinear}  # the paper resizes to 256 and crops 224 for every model
models:
  - {name: resnet50, arch: resnet50.tv_in1k}
  - {name: deit-t, arch: deit_tiny_patch16_224.fb_in1k}
  - {name: deit-s, arch: deit_small_patch16_224.fb_in1k}
  - {name: deit-b, arch: deit_base_patch16_224.fb_in1k}
  - {name: tnt-s, arch: tnt_s_legacy_patch16_224.in1k}
  - name: vit-l  # the paper's original ViT-L; timm's current tags have other weights
    arch: vit_large_patch16_224
    weights: https://github.com/rwightman/pytorch-image-models/releases/download/v0.1-vitjx/jx_vit_large_p16_224-4ee7a4dc.pth
  # T2T-ViT is not in timm. With its authors' repository on PYTHONPATH:
  # - {name: t2t-24, arch: "models.t2t_vit:t2t_vit_24", weights: checkpoints/t2t_vit_24.pth, use_ema: false}
evaluations:
  - pixel_drop
  - {kind: patch_drop, drop: 50%, grid: [4, 7, 8, 14, 16, 28, 56, 112, 224]}
