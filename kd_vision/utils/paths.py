"""Locates the package's bundled data and its cache."""

import os
from pathlib import Path

from kd_vision.utils.errors import UserError


def get_bundled_directory(name: str) -> Path:
    """Return a data directory of the checkout, or its copy under the install prefix's `share/`."""
    root = Path(__file__).resolve().parents[2]
    if (root / "package.xml").is_file() and (root / "resource" / "kd_vision").is_file():
        return root / name
    for prefix in (root, *root.parents):
        if (directory := prefix / "share" / "kd_vision" / name).is_dir():
            return directory
    raise UserError(f"share/kd_vision/{name} is not installed: install kd_vision again")


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kd_vision"
