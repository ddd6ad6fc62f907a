# Fine-tune an ImageNet ResNet-18 on your own photographs, with and without masks, and certify both. A 47 MB download.
# Put them in a folder for each class, as in photographs/cats/1.jpg, or pass datasets.photos.path=...
datasets:
  - {name: photos, path: photographs, holdout: 25%, limit: {train: 200, eval: 50}}  # raise the limits for real use
models:
  - {name: resnet18, arch: resnet18.a1_in1k, image_size: 96}
strategies: [plain, greedy]
patch: 2%
train: {unmasked_epochs: 2, epochs: 3, batch_size: 16, optimizer: adamw, lr: 5e-4, schedule: cosine}
evaluations:
  - {kind: certify, masks: [3, 6]}
