"""Helpers that contain no batch norm arithmetic."""
