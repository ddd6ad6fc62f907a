{
 "datasets": [
  {
   "name": "digits",
   "limit": 20
  }
 ],
 "models": [
  {
   "name": "tiny",
   "arch": "vit_tiny_patch16_224",
   "weights": "random",
   "image_size": 32,
   "args": {
    "patch_size": 8,
    "embed_dim": 16,
    "depth": 2,
    "num_heads": 2
   }
  }
 ],
 "strategies": [
  "plain"
 ],
 "patch": "5px",
 "train": {
  "epochs": 1,
  "batch_size": 16
 },
 "evaluations": [
  {
   "kind": "certify",
   "masks": 3
  }
 ],
 "resources": {
  "gpus_per_replica": 0
 }
}