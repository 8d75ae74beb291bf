"""The prompt's term, and the two seams that add it inside an attention layer."""
