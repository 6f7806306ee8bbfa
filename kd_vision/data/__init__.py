"""Reads images, video and labelled sets into one sample type."""
