"""The view scorer, and the speed tricks behind it. Needs only torch, timm and NumPy."""
