"""Batch normalization for Equinox."""

from jaxbn.equinox._batch_norm import BatchNorm
from jaxbn.equinox._convert import convert

__all__ = ["BatchNorm", "convert"]
