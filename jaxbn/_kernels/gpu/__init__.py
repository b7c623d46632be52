"""Reductions that move fewer bytes on a GPU."""
