"""The detector network."""
