"""Gradient verification, which shares no arithmetic with the layer."""
