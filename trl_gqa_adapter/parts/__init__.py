"""The pieces of an adapter. A part is one adapter's tensors on one module of the base, which is called its host."""
