"""Population statistics: collection, `reestimate` and `diagnose`."""
