"""Contact sheets of a detector's worst false positives and false negatives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import cv2
import numpy as np

from kd_vision.data.sample import Sample
from kd_vision.evaluation.matching import MATCH_COLORS, MatchResult
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import FONT, draw_detections
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.boxes import box_area

ErrorType = Literal["false_positives", "false_negatives"]
SHEET_FILES: dict[ErrorType, str] = {
    "false_positives": "false-positives.jpg",
    "false_negatives": "false-negatives.jpg",
}
MAX_TILES, SHEET_COLUMNS = 24, 6
TILE_SIZE, CAPTION_HEIGHT = 300, 22
MAX_CAPTION_CHARACTERS = 34
CONTEXT_SCALE = 1.6  # a crop's side, relative to its box's long side
MIN_CROP_SIDE = 64


class DetectionError(NamedTuple):
    sample: Sample
    match: MatchResult  # of the whole image
    error: Detections  # one row


def rank_errors(
    matches: Sequence[tuple[Sample, MatchResult]], error_type: ErrorType
) -> list[DetectionError]:
    """Sort false positives by descending score, and false negatives by descending area."""
    errors = [
        DetectionError(sample, match, getattr(match, error_type)[row : row + 1])
        for sample, match in matches
        for row in range(len(getattr(match, error_type)))
    ]
    # A false negative's score is 0, so its area decides.
    return sorted(errors, key=lambda e: (-e.error.scores[0], -box_area(e.error.boxes)[0]))


def create_error_sheet(errors: Sequence[DetectionError], error_type: ErrorType) -> Image:
    """Tile the first MAX_TILES errors in rows."""
    tiles = [_create_tile(error, error_type) for error in errors[:MAX_TILES]]
    blank = np.zeros((TILE_SIZE, TILE_SIZE, 3), np.uint8)
    if not tiles:
        return _add_caption(blank, f"no {error_type.replace('_', ' ')}")
    columns = min(len(tiles), SHEET_COLUMNS)
    tiles += [_add_caption(blank, "")] * (-len(tiles) % columns)
    return np.vstack([np.hstack(tiles[i : i + columns]) for i in range(0, len(tiles), columns)])


def _create_tile(item: DetectionError, error_type: ErrorType) -> Image:
    """Crop around the error. The image's other boxes are thin, and have no caption."""
    box = item.error.boxes[0]
    side = max(MIN_CROP_SIDE, CONTEXT_SCALE * float((box[2:] - box[:2]).max()))
    image = item.sample.read()
    side = min(side, max(image.shape[:2]))
    slack = np.array(image.shape[1::-1]) - side  # negative where the crop exceeds the image
    origin = ((box[:2] + box[2:] - side) / 2).clip(
        np.minimum(slack / 2, 0), np.maximum(slack, slack / 2)
    )
    scale = TILE_SIZE / side
    transform = np.column_stack([scale * np.eye(2), -scale * origin])
    tile = cv2.warpAffine(image, transform, (TILE_SIZE, TILE_SIZE))

    def map_to_tile(detections: Detections) -> Array:
        return np.asarray((detections.boxes - np.tile(origin, 2)) * scale)

    for category, detections in item.match._asdict().items():
        for x1, y1, x2, y2 in map_to_tile(detections).round().astype(int).tolist():
            cv2.rectangle(tile, (x1, y1), (x2, y2), MATCH_COLORS[category])
    error = replace(item.error, boxes=map_to_tile(item.error))
    tile = draw_detections(tile, error, MATCH_COLORS[error_type])
    return _add_caption(tile, item.sample.path.name[-MAX_CAPTION_CHARACTERS:])


def _add_caption(tile: Image, text: str) -> Image:
    tile = np.pad(tile, ((0, CAPTION_HEIGHT), (0, 2), (0, 0)))
    text = text.encode("ascii", "replace").decode()  # OpenCV 4's fonts have only ASCII
    cv2.putText(tile, text, (3, len(tile) - 7), FONT, 0.42, (255, 255, 255), 1, cv2.LINE_AA)
    return tile
