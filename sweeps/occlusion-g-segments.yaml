# "Intriguing Properties of Vision Transformers", appendix G: segments from attention, scored on PASCAL VOC 2012.
# VOC must be at data/VOC2012, and the shape-biased checkpoints under checkpoints/.
datasets:
  - {name: voc, path: data/VOC2012, preprocess: {interpolation: bilinear}}
models:
  - {name: deit-s, arch: deit_small_patch16_224.fb_in1k, image_size: 512}
  - {name: deit-s-sin, arch: deit_small_patch16_224, weights: checkpoints/deit_s_sin.pth, use_ema: false, image_size: 512}
  - name: deit-s-sin-distilled
    arch: deit_small_distilled_patch16_224
    weights: checkpoints/deit_s_sin_dist.pth
    use_ema: false
    image_size: 512
evaluations:
  - {kind: segment, token: [class, distillation]}
