"""Decodes the pixel encodings of sensor_msgs/Image to 8-bit BGR."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from kd_vision.runtime.bit_depth import convert_to_8_bit
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.errors import UserError
from kd_vision.utils.limits import MAX_PIXELS


class Encoding(NamedTuple):
    channels: int
    depth: int  # bytes per channel
    conversion: int | None
    rows: float = 1  # stored rows per image row


_COLOR_LAYOUTS = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    # ROS names a Bayer pattern from pixel (0, 0), and OpenCV from pixel (1, 1).
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
ENCODINGS = {
    **{
        f"{name}{8 * depth}": Encoding(channels, depth, conversion)
        for name, (channels, conversion) in _COLOR_LAYOUTS.items()
        for depth in (1, 2)
    },
    "8UC1": Encoding(1, 1, cv2.COLOR_GRAY2BGR),
    "16UC1": Encoding(1, 2, cv2.COLOR_GRAY2BGR),
    "8UC3": Encoding(3, 1, None),
    "8UC4": Encoding(4, 1, cv2.COLOR_BGRA2BGR),
    **dict.fromkeys(("uyvy", "yuv422"), Encoding(2, 1, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuyv", "yuv422_yuy2"), Encoding(2, 1, cv2.COLOR_YUV2BGR_YUY2)),
    "nv12": Encoding(1, 1, cv2.COLOR_YUV2BGR_NV12, 1.5),
    "nv21": Encoding(1, 1, cv2.COLOR_YUV2BGR_NV21, 1.5),
    "nv24": Encoding(1, 1, None, 3),
}
# BT.601 with limited range, as in OpenCV's conversions of the other YUV encodings.
YUV_TO_BGR = np.array(
    [[1.164, 2.018, 0, -276.93], [1.164, -0.391, -0.813, 135.49], [1.164, 0, 1.596, -222.91]]
)


def check_pixel_count(width: int, height: int, frame_type: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UserError(
            f"a {width}x{height} {frame_type} frame must have from 1 to {MAX_PIXELS:,} pixels"
        )


def read_unpadded_rows(message: Any, pixel_bytes: int, rows_per_row: float = 1) -> Array:
    """Validate an Image's dimensions, and return its bytes as rows without padding."""
    width, height, step = message.width, message.height, message.step
    check_pixel_count(width, height, message.encoding)
    rows, row_bytes = int(height * rows_per_row), width * pixel_bytes
    description = f"a {width}x{height} {message.encoding} frame"
    if step < row_bytes:
        raise UserError(f"{description} needs a step of at least {row_bytes}, not {step}")
    if len(message.data) != rows * step:
        raise UserError(
            f"{description} with step {step} needs {rows * step} bytes, not {len(message.data)}"
        )
    return np.frombuffer(message.data, np.uint8).reshape(rows, step)[:, :row_bytes]


def convert_to_bgr(pixels: Array, name: str) -> Image:
    """`pixels` has 8 bits per channel."""
    if (conversion := ENCODINGS[name].conversion) is None:
        return pixels
    try:
        return cv2.cvtColor(pixels, conversion)
    except cv2.error as error:
        raise UserError(f"a {name} frame cannot be converted: its sides must be even") from error


def decode_raw(message: Any) -> Image:
    """`message` has the fields of sensor_msgs/Image. The result may share its memory."""
    name = message.encoding
    if name not in ENCODINGS:
        raise UserError(f"the encoding {name!r} is not one of {', '.join(ENCODINGS)}")
    channels, depth, _, rows_per_row = ENCODINGS[name]
    if name == "nv24":
        return _decode_nv24(message)
    pixels = read_unpadded_rows(message, channels * depth, rows_per_row)
    if depth == 2:
        stored = np.ascontiguousarray(pixels).view(">u2" if message.is_bigendian else "<u2")
        pixels = convert_to_8_bit(
            stored.astype(np.uint16, copy=False).reshape(len(stored), -1, channels)
        )
    return convert_to_bgr(pixels.reshape(len(pixels), message.width, channels), name)


def _decode_nv24(message: Any) -> Image:
    """A Y plane, then a plane of interleaved U and V at full resolution and twice the step."""
    width, height = message.width, message.height
    # Drivers give the step either of the Y plane, or of all planes together.
    is_total_step = message.step >= 3 * width and len(message.data) == height * message.step
    read_unpadded_rows(message, 1, 1 if is_total_step else 3)
    content, step = np.frombuffer(message.data, np.uint8), len(message.data) // (3 * height)
    luma = content[: height * step].reshape(height, step)[:, :width]
    chroma = content[height * step : 3 * height * step].reshape(height, step, 2)[:, :width]
    return cv2.transform(np.dstack([luma, chroma]), YUV_TO_BGR)
