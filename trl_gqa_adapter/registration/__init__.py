"""Adding a model type at run time, after a self-check."""
