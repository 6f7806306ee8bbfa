"""Reads and writes image files."""

import os
import re
from pathlib import Path

import cv2
import numpy as np

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.directories import list_files
from kd_vision.runtime.bit_depth import convert_to_8_bit
from kd_vision.runtime.compressed_image import JPEG_END, JPEG_START
from kd_vision.utils.array_types import Image
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError
from kd_vision.utils.limits import MAX_PIXELS
from kd_vision.utils.outputs import MEDIA_SIGNATURE, is_own_output
from kd_vision.utils.paths import get_bundled_directory
from kd_vision.utils.stderr import suppress_stderr

WRITABLE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
IMAGE_SUFFIXES = WRITABLE_SUFFIXES | {".avif", ".jfif", ".jpe", ".pgm"}
ANNOTATED_SUFFIX = ".detections.jpg"
EXIF_SEARCH_BYTES = 2**16
EXIF_MARKERS = (b"Exif\0\0", b"eXIf")
# A TIFF header, and the orientation entry that follows it: tag 0x0112, one SHORT.
EXIF_ORIENTATION = re.compile(
    rb"(?s)(?:%b)(?:"
    rb"MM.{1,4096}?\x01\x12\0\x03\0\0\0\x01\0(.)|"
    rb"II.{1,4096}?\x12\x01\x03\0\x01\0\0\0(.))" % b"|".join(EXIF_MARKERS)
)


def read_image(path: Path, apply_exif: bool = True) -> Image:
    """Decode to 8-bit BGR. The CLI sets OpenCV's pixel limit, which applies before decoding."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if not apply_exif:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if not path.is_file():
        raise UserError(f"{path} is not a readable image: it is a broken link or a special file")
    content = path.read_bytes()
    if content.startswith(JPEG_START):
        content += JPEG_END  # unlike imread, imdecode rejects a file without this marker
    try:
        with suppress_stderr:
            image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise UserError(f"{path} exceeds the limit of {MAX_PIXELS:,} pixels") from error
        image = None
    if image is None or image.dtype not in (np.uint8, np.uint16):
        raise UserError(f"{path} is not a readable image with 8 or 16 bits per channel")
    return convert_to_8_bit(image) if image.dtype == np.uint16 else image


def read_exif_orientation(path: Path) -> int:
    """Return 1 for an upright image, 2 to 4 for flips and a half turn, and 5 to 8 if transposed."""
    with path.open("rb") as file:
        content = file.read(EXIF_SEARCH_BYTES)
    # A substring search is much faster than the pattern's, and many files have no EXIF data.
    has_exif = any(marker in content for marker in EXIF_MARKERS)
    match = EXIF_ORIENTATION.search(content) if has_exif else None
    return ord(match[1] or match[2]) if match else 1


def check_image_suffix(path: Path) -> None:
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise UserError(f"{path} needs an image extension, such as .jpg or .png")


def write_image(path: Path, image: Image, signature: bytes = MEDIA_SIGNATURE) -> None:
    """An empty `signature` is for images that are data, and not a command's annotated output."""
    check_image_suffix(path)
    success, content = cv2.imencode(path.suffix, image)
    if not success:
        raise UserError(f"cannot encode a {image.shape[1]}x{image.shape[0]} image as {path}")
    write_atomically(path, content.tobytes() + signature)


def is_earlier_output(path: Path) -> bool:
    """Whether `path` is an annotated image or video, which a directory scan skips."""
    if path.name.endswith(ANNOTATED_SUFFIX):
        return True
    is_media = path.suffix.lower() in {*WRITABLE_SUFFIXES, ".mp4"}
    return is_media and path.is_file() and os.access(path, os.R_OK) and is_own_output(path)


def scan_images(directory: Path, account: SourceAccount, label_suffixes: set[str]) -> list[Path]:
    """List the images of a labelled set, and count the files that are neither image nor label."""
    images = []
    for path in list_files(directory):
        if is_earlier_output(path):
            account.add_item("earlier outputs of kd_vision skipped", path.name)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            images.append(path)
        elif path.suffix.lower() not in label_suffixes:
            account.add_item("unsupported files skipped", path.name)
    if not images:
        raise UserError(f"{directory} contains no images ({' '.join(sorted(IMAGE_SUFFIXES))})")
    return images


def get_sample_paths() -> list[Path]:
    """Return the bundled images."""
    return list_files(get_bundled_directory("pictures"), IMAGE_SUFFIXES)
