"""Code that the adapters share. Nothing here imports a model library."""
