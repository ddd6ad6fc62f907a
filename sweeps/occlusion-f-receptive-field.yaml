# "Intriguing Properties of Vision Transformers", appendix F: the image in each corner (Table 8), and attention.
# ImageNet must be at data/imagenet, or pass datasets.imagenet.path=...
datasets:
  - name: imagenet
    path: data/imagenet
    preprocess: {crop: 0.875, interpolation: bilinear}  # the paper resizes to 256 and crops 224 for every model
published: vit-occlusion
models:
  - {name: resnet50, arch: resnet50.tv_in1k}
  - {name: deit-t, arch: deit_tiny_patch16_224.fb_in1k}
  - {name: deit-s, arch: deit_small_patch16_224.fb_in1k}
  - {name: deit-b, arch: deit_base_patch16_224.fb_in1k}
evaluations:
  - corner
  - attention
  - {kind: attention, under: corner, corner: [top_left, top_right, bottom_left, bottom_right]}
