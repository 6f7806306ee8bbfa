"""One module per command: each parses arguments, calls the package and prints."""
