"""The guard for every output: a command replaces only kd_vision's own files, and never an input."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kd_vision.utils.errors import UserError

# Appended to images and videos, whose decoders ignore it. To MP4 it is a `free` box.
MEDIA_SIGNATURE = b"\0\0\0\x18freekd_vision output"
SIGNATURE_BYTES = 8192  # searched at each end of a file
# How a file that kd_vision wrote begins or ends, by suffix.
SIGNATURES = {
    ".jsonl": rb'\A\{"source": "[^\n]*", "frame": \d+, "detections": \[',
    ".json": rb'\A\{\n "(ap": \S+,\n "ap50|format_version": \d+,\n "data)": ',
    ".html": rb"<title>kd_vision training report</title>",
    ".onnx": rb"kd_vision_sha256",
    ".safetensors": rb'"__metadata__":\{"kd_vision":',
    ".pt": rb"(?s)format_version.{1,40}description.{1,40}architecture",
}


def is_own_output(path: Path) -> bool:
    """Whether kd_vision wrote this file. Saving it with another program removes the signature."""
    with path.open("rb") as file:
        content = file.read(SIGNATURE_BYTES)
        file.seek(max(len(content), file.seek(0, os.SEEK_END) - SIGNATURE_BYTES))
        content += file.read()
    pattern = SIGNATURES.get(path.suffix.lower())
    return bool(re.search(pattern, content)) if pattern else content.endswith(MEDIA_SIGNATURE)


class OutputGuard:
    def __init__(self, inputs: Iterable[Path]) -> None:
        """Files are compared by inode, which covers every spelling and every kind of link."""
        self._inputs = {_get_identity(path): path for path in inputs if path.exists()}

    def check_path(self, path: Path, option: str = "--output") -> Path:
        """Return `path` if the command may write to it, and raise otherwise."""
        if not path.exists():
            return path
        if source := self._inputs.get(_get_identity(path)):
            raise UserError(f"{path} would overwrite the input {source}: choose another {option}")
        if not path.is_file() or (path.stat().st_size and not is_own_output(path)):
            raise UserError(
                f"{path} exists, and is not an output of kd_vision: "
                f"delete it, or choose another {option}"
            )
        return path


def _get_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
