"""Converts 16-bit frames to 8 bits, whatever part of the range the camera uses.

A 10-bit or 12-bit sensor fills only the low values, and a thermal one a narrow band. The mapping
depends on one frame alone, so that the node, `detect` and training agree. It is continuous in the
frame's percentiles, so it neither jumps between bit depths nor reacts to small highlights.
"""

import math

import cv2
import numpy as np

from kd_vision.utils.array_types import Array

FULL_RANGE = 65536
SAMPLE_COUNT = 3000
TAIL_FRACTION = 0.02  # of the pixels at each end, which do not affect the window
# The window's width as a function of the range that the frame uses: at least 10 bits, a margin for
# the tails up to 14 bits, and no rescaling from half of the full range on.
USED_RANGES, WINDOW_WIDTHS = (0, 890, 16384, 32768), (1024, 1024, 18840, FULL_RANGE)
# Nearby pixels differ by 0.23 of the used range in white noise, and by much less in an image.
NOISE_RATIOS, NOISE_WIDENING = (0.1, 0.2), (1, 30)


def convert_to_8_bit(pixels: Array) -> Array:
    """`pixels` is (height, width, channels) uint16. A fourth channel is alpha."""
    start, width = _compute_window(pixels[..., :3])
    if width >= FULL_RANGE:
        return (pixels >> 8).astype(np.uint8)
    gain, rows = 256 / width, pixels.reshape(len(pixels), -1)
    scaled = cv2.addWeighted(rows, gain, rows, 0, -start * gain, dtype=cv2.CV_8U)
    return scaled.reshape(pixels.shape)


def _compute_window(pixels: Array) -> tuple[float, float]:
    """Return the first value and the width of the range that is mapped to 0..255."""
    # An odd step samples every color of a Bayer mosaic, and an offset of 2 compares equal colors.
    step = math.isqrt(pixels.shape[0] * pixels.shape[1] // SAMPLE_COUNT) | 1
    samples, neighbors = pixels[::step, ::step], pixels[::step, 2::step]
    values = np.sort(samples, axis=None)
    low, high = (int(values[int(q * len(values))]) for q in (TAIL_FRACTION, 1 - TAIL_FRACTION))
    used_range = high - low
    differences = np.abs(samples[:, : neighbors.shape[1]].astype(np.int32) - neighbors)
    noise = float(np.median(differences)) if differences.size else 0.0
    widening = np.interp(noise / max(used_range, 1), NOISE_RATIOS, NOISE_WIDENING)
    width = float(np.interp(used_range * widening, USED_RANGES, WINDOW_WIDTHS))
    # The unused part is split in the same ratio as in the full range: a flat frame keeps its level.
    return low - (width - used_range) * low / (FULL_RANGE - used_range), width
