"""From indexed images to augmented batches."""
