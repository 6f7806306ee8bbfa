"""Writes, scores and compares the model files."""
