"""Reads PyTorch tensors without importing PyTorch."""

from typing import Any


def convert_tensor(value: Any) -> Any:
    """Returns a PyTorch tensor as a NumPy array, and any other value unchanged."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    is_half = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
    return (value.float() if is_half else value).numpy()
