"""The view scorer, and the speed tricks behind it. Scoring needs only torch, timm and NumPy."""
