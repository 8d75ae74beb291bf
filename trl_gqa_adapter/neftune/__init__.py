"""NEFTune: noise on the token embeddings while a model trains (arXiv 2310.05914)."""
