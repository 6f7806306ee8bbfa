"""Sparsification and structured pruning of a student."""
