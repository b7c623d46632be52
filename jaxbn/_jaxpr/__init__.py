"""Reads a traced function: its operations, and the batch norms among them."""
