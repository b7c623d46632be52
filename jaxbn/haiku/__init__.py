"""Batch normalization for Haiku."""

from jaxbn.haiku._batch_norm import BatchNorm
from jaxbn.haiku._convert import convert

__all__ = ["BatchNorm", "convert"]
