"""Decodes the JPEG and PNG frames of sensor_msgs/CompressedImage to 8-bit BGR."""

import struct
from typing import Any

import cv2
import numpy as np

from kd_vision.runtime.bit_depth import convert_to_8_bit
from kd_vision.runtime.raw_image import ENCODINGS, check_pixel_count, convert_to_bgr, decode_raw
from kd_vision.utils.array_types import Image
from kd_vision.utils.errors import UserError
from kd_vision.utils.stderr import suppress_stderr

PNG_START, JPEG_START, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def decode_compressed(message: Any) -> Image:
    """`message` has the fields of sensor_msgs/CompressedImage."""
    content = bytes(message.data)
    corrupt_error = UserError(
        f"a {message.format!r} frame of {len(content)} bytes is corrupt or truncated"
    )
    if not content.startswith((PNG_START, JPEG_START)):
        raise UserError(f"a {message.format!r} frame is neither JPEG nor PNG")
    try:
        width, height = _read_header_size(content)
    except struct.error as error:
        raise corrupt_error from error
    check_pixel_count(width, height, "compressed")
    # image_transport writes `ORIGINAL; jpeg compressed STORED`, and may leave Bayer data a mosaic.
    original, _, stored = message.format.partition(";")
    is_converted = any(name in stored for name in ("compressed bgr", "compressed rgb", "mono"))
    is_bayer = original.startswith("bayer") and original in ENCODINGS and not is_converted
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_GRAYSCALE if is_bayer else cv2.IMREAD_COLOR)
    with suppress_stderr:
        image = cv2.imdecode(
            np.frombuffer(content, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION
        )
    if image is None:
        raise corrupt_error
    if image.dtype == np.uint16:
        image = convert_to_8_bit(np.atleast_3d(image))
    if is_bayer or "compressed rgb" in stored:
        return convert_to_bgr(image, original if is_bayer else "rgb8")
    return image


def _read_header_size(content: bytes) -> tuple[int, int]:
    """Read width and height from the header, to reject an oversized frame before decoding."""
    if content.startswith(PNG_START):
        width, height = struct.unpack_from(">II", content, 16)
        return width, height
    offset = len(JPEG_START)
    while True:
        prefix, marker, length = struct.unpack_from(">BBH", content, offset)
        if prefix != 0xFF:
            raise struct.error("no marker")
        if marker in JPEG_FRAME_MARKERS:
            # Without the end marker, some OpenCV versions would fill the rest with gray.
            if content.rfind(JPEG_END) < offset:
                raise struct.error("no end")
            height, width = struct.unpack_from(">HH", content, offset + 5)
            return width, height
        offset += 1 if marker == 0xFF else 2 + length


def decode_frame(message: Any) -> Image:
    """Decode an Image or a CompressedImage, from a topic or a bag."""
    return decode_compressed(message) if hasattr(message, "format") else decode_raw(message)
