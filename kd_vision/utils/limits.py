"""Input limits. Imports nothing, so that the CLI can apply them before OpenCV loads."""

MAX_PIXELS = 64_000_000
