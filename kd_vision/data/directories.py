"""Lists the files of a directory tree."""

import os
import re
from collections.abc import Collection
from pathlib import Path


def list_files(directory: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """List recursively in natural order (`9.jpg` before `10.jpg`), without hidden files.

    Symbolic links are followed. A directory that is reachable twice is listed once.
    """
    paths: list[Path] = []
    visited: set[Path] = set()
    pending = [directory]
    while pending:  # real directories come first, so that a link never replaces their names
        current = pending.pop()
        if (resolved := current.resolve()) in visited:
            continue
        visited.add(resolved)
        for entry in sorted(os.scandir(current), key=lambda entry: entry.name):
            path = current / entry.name
            if entry.name.startswith("."):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                pending.insert(0 if entry.is_symlink() else len(pending), path)
            elif suffixes is None or path.suffix.lower() in suffixes:
                paths.append(path)
    return sorted(paths, key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> tuple[str, Path]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), str(path)), path
