"""Draws detections on images."""

import colorsys
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from kd_vision.runtime.detections import Detections
from kd_vision.utils.array_types import Image

FONT = cv2.FONT_HERSHEY_SIMPLEX
SHEET_ROW_HEIGHT, SHEET_WIDTH = 420, 1920
GOLDEN_RATIO = 0.618034  # as a hue step, it separates the colors of adjacent class ids


def get_class_color(class_id: int) -> tuple[float, float, float]:
    """Return blue, green and red, from 0 to 1."""
    return colorsys.hsv_to_rgb((0.3 + class_id * GOLDEN_RATIO) % 1, 0.6, 1.0)


def draw_detections(image: Image, detections: Detections, bgr: Sequence[float] = ()) -> Image:
    """Return a copy with boxes and captions, the highest score on top. `bgr` overrides colors."""
    canvas = image.copy()
    scale = max(0.4, min(canvas.shape[:2]) / 1000)
    thickness = max(1, round(3 * scale))
    rows = zip(
        detections.format_captions(), detections.boxes, detections.class_ids.tolist(), strict=True
    )
    for text, box, class_id in reversed(list(rows)):
        color = bgr or [255 * part for part in get_class_color(class_id)]
        x1, y1, x2, y2 = map(round, box.tolist())
        cv2.rectangle(canvas, (x1, y1), (x2, y2), color, thickness + 1)
        (width, height), descent = cv2.getTextSize(text, FONT, scale, thickness)
        left, top = max(0, min(x1, canvas.shape[1] - width)), max(0, y1 - height - descent - 2)
        cv2.rectangle(canvas, (left, top), (left + width, top + height + descent + 2), color, -1)
        cv2.putText(
            canvas, text, (left, top + height + 1), FONT, scale, (0, 0, 0), thickness, cv2.LINE_AA
        )
    return canvas


def resize_with_boxes(
    image: Image, results: Sequence[Detections], size: Sequence[int]
) -> tuple[Image, list[Detections]]:
    """Resize an image and its boxes to `size` (width, height)."""
    scales = np.tile(np.divide(size, image.shape[1::-1], dtype=np.float32), 2)
    method = cv2.INTER_AREA if scales[0] < 1 else cv2.INTER_LINEAR
    scaled = [replace(detections, boxes=detections.boxes * scales) for detections in results]
    return cv2.resize(image, size, interpolation=method), scaled


def create_contact_sheet(results: Sequence[tuple[Image, Detections]]) -> Image:
    """Tile images in rows of equal height. Boxes are drawn after resizing, for legible captions."""
    height, width = results[0][0].shape[:2]
    if len(results) > 1:
        height = max(1, min(height, SHEET_ROW_HEIGHT, SHEET_WIDTH // 2 * height // width))
    rows: list[list[Image]] = [[]]
    for image, detections in results:
        width = min(max(1, round(image.shape[1] * height / len(image))), 16 * height)
        if rows[-1] and width + sum(other.shape[1] for other in rows[-1]) > SHEET_WIDTH:
            rows.append([])
        thumbnail, (scaled,) = resize_with_boxes(image, [detections], (width, height))
        rows[-1].append(draw_detections(thumbnail, scaled))
    strips = [np.hstack(row) for row in rows]
    max_width = max(strip.shape[1] for strip in strips)
    return np.vstack([np.pad(s, ((0, 0), (0, max_width - s.shape[1]), (0, 0))) for s in strips])
