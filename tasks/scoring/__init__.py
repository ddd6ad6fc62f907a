"""Fast and checked computation of a model's logits for views, which are images with masks applied.

`ViewScorer` (scorer.py) is the entry point. It is composed of:

- `ViewBuilder`, which blanks the masked pixels;
- `ViewEngine`, which runs views through the model in batches that fit in memory (token_scorers.py has the engines whose
  masks remove a vision transformer's tokens);
- the model's *twin*, a faster copy that shares its weights (twin_selection.py), and `CompiledTwin`;
- `PrecisionGuard`, which repeats in float32 what half precision may have got wrong;
- `ReuseEngine`, which shares a CNN's activations between the views of an image;
- `PurityGuard` and `Audit`, which check that the logits can be trusted.

A *fast path* is any of these optimisations. Each is used only if the model's structure proves it correct, and is
compared with the *plain model* (the user's model, run as it is) before and during use.

Shapes are written with N images, V views, M masks in a table and K masks per view. A mask is a box of (top, left,
bottom, right). The package needs only torch, timm and NumPy.
"""
