"""Batch norm with statistics for each time step (Cooijmans et al., 2016)."""
