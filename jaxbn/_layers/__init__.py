"""The layers as pure functions. Start with `standard.py`."""
