"""The account of a source: what was read and what was skipped, with counts and reasons."""

import logging
from collections import defaultdict

LOGGER = logging.getLogger("kd_vision.sources")  # the CLI attaches a handler


class SourceAccount:
    def __init__(self, source: object) -> None:
        self._source = source
        self._examples: dict[str, list[object]] = defaultdict(list)

    def add_item(self, category: str, example: object) -> None:
        """`category` is a plural noun phrase that gives the reason, as in "unsupported files"."""
        self._examples[category].append(example)

    def format_items(self) -> list[str]:
        return [
            f"{len(examples)} {category} ({examples[0]}{', ...' if len(examples) > 1 else ''})"
            for category, examples in self._examples.items()
        ]

    def log_summary(self, summary: str) -> None:
        LOGGER.info("%s: %s", self._source, "; ".join([summary, *self.format_items()]))
