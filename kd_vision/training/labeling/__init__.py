"""Pseudo-labels from cached teacher inference."""
