"""Writes the image on which a user reviews pseudo-labels and candidates."""

from collections.abc import Sequence
from pathlib import Path

from kd_vision.data.image_file import write_image
from kd_vision.data.sample import Sample
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import create_contact_sheet
from kd_vision.training.utils import distributed

SHEET_FILE = "contact_sheet.jpg"
MAX_SHEET_IMAGES = 96


def write_contact_sheet(path: Path, results: Sequence[tuple[Sample, Detections]]) -> None:
    """Only the main process writes, and only if there is an image. The caller guards `path`."""
    if results and distributed.is_main_process():
        shown = results[:MAX_SHEET_IMAGES]
        write_image(path, create_contact_sheet([(sample.read(), boxes) for sample, boxes in shown]))
