"""What is known about base models: the supported types, where their decoder is, and how to read their weights."""
