"""`fuse`. Start with `rewrite.py`, which applies the list in `passes/` to each norm."""
