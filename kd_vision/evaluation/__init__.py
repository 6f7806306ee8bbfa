"""Scores and times a model file."""
