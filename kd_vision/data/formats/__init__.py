"""One reader per annotation or recording format."""
