"""Atomic file writes."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_output_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends without an error."""
    path = path.resolve()  # a symbolic link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, because OpenCV selects the format by it.
    thread_id = threading.get_native_id()  # unique across processes too
    partial_path = path.with_name(f".{path.stem[:100]}.{thread_id}.partial{path.suffix}")
    try:
        yield partial_path
        with partial_path.open("rb") as written:
            os.fsync(written.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. No writer may be active in `directory`."""
    for path in directory.glob(".*.[0-9]*.partial.*"):
        path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_output_path(path) as partial_path:
        partial_path.write_bytes(content)
