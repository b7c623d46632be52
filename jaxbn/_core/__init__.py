"""The paper's algorithms in standard `jax.numpy` operations. Start with `algorithm.py`."""
