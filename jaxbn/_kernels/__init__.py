"""Performance only: every function here matches `jaxbn._core` up to rounding error."""
