"""Reads LabelMe directories: a JSON file beside each annotated image."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.formats.annotations import (
    check_label_coverage,
    log_image_set,
    resolve_orientations,
)
from kd_vision.data.sample import ImageSet, Label, Labels, Sample
from kd_vision.utils.errors import UserError

AREA_SHAPES = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")
THIN_SHAPES = ("point", "points", "line", "linestrip")


def is_labelme_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"shapes"' in file.read(4096)


def read_labelme(
    directory: Path, images: Sequence[Path], label_files: Collection[Path], account: SourceAccount
) -> ImageSet:
    unmatched, samples = set(label_files), []
    for image in images:
        path = image.with_suffix(".json")
        samples.append(_read_sample(image, path, account) if path in label_files else Sample(image))
        unmatched.discard(path)
    annotated = {sample.path for sample in samples if sample.labels}
    check_label_coverage(directory, images, annotated, sorted(unmatched), account)
    samples = [s if s.labels else Sample(s.path, Labels.from_rows([])) for s in samples]
    samples = resolve_orientations(directory, samples, account)
    log_image_set(samples, account)
    classes = {name for sample in samples if sample.labels for name in sample.labels.names}
    return ImageSet(directory, samples, tuple(sorted(classes)))


def _read_sample(image: Path, path: Path, account: SourceAccount) -> Sample:
    try:
        document, rows = json.loads(path.read_bytes()), []
        for shape in document["shapes"]:
            shape_type = shape.get("shape_type") or "polygon"
            if shape_type in AREA_SHAPES:
                rows.append(_parse_shape(shape))
            elif shape_type in THIN_SHAPES:
                account.add_item("points and lines skipped", path.name)
            else:
                raise ValueError(f"unknown shape_type {shape_type}")
        size = int(document.get("imageWidth") or 0), int(document.get("imageHeight") or 0)
        return Sample(image, Labels.from_rows(rows), size if all(size) else None)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a LabelMe annotation: {error!r}") from error


def _parse_shape(shape: dict[str, Any]) -> Label:
    points = np.array(shape["points"], float).reshape(-1, 2)
    if shape.get("shape_type") == "circle":  # its center, and a point on it
        center, edge = points
        points = center + math.dist(center, edge) * np.array([[-1], [1]])
    (x1, y1), (x2, y2) = points.min(0).tolist(), points.max(0).tolist()
    return Label(str(shape["label"]).strip(), (x1, y1, x2, y2))
