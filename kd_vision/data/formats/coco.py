"""Reads and writes COCO JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.formats.annotations import (
    Box,
    enclose_rotated_box,
    log_image_set,
    resolve_orientations,
)
from kd_vision.data.paths import resolve_paths
from kd_vision.data.sample import ImageSet, Label, Labels, Sample
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError

MAX_NORMALIZED_COORDINATE = 1.5  # a normalized center plus a normalized size


def read_coco(path: Path) -> ImageSet:
    try:
        return _parse_document(path, json.loads(path.read_bytes()))
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path} is not COCO JSON: an entry has no {error}") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} is not COCO JSON: {error}") from error


def _parse_document(path: Path, document: dict[str, Any]) -> ImageSet:
    if not isinstance(document, dict):
        raise ValueError("it is a list. From Label Studio, export as COCO and not as JSON")
    names = {entry["id"]: str(entry["name"] or "").strip() for entry in document["categories"]}
    objects: dict[Any, list[Label]] = {image["id"]: [] for image in document["images"]}
    if len(objects) < len(document["images"]):
        raise UserError(f"{path}: two images have the same id")
    for entry in document["annotations"]:
        for key, listed in (("image_id", objects), ("category_id", names)):
            if entry[key] not in listed:
                raise UserError(f"{path}: an annotation has the unlisted {key} {entry[key]!r}")
        # CVAT sets iscrowd on every mask, so the flag counts only for other exporters.
        crowd = bool(int(entry.get("iscrowd") or 0)) and not (
            "attributes" in entry and isinstance(entry.get("segmentation"), dict)
        )
        objects[entry["image_id"]].append(
            Label(names[entry["category_id"]], _parse_box(entry), crowd)
        )
    # Label Studio records upload paths, and the stored size of an image that it shows upright.
    is_label_studio = "Label Studio" in str(document.get("info"))
    file_names = [image["file_name"] for image in document["images"]]
    paths = resolve_paths(path, file_names, _list_roots(path), is_relocated=is_label_studio)
    samples, account = [], SourceAccount(path)
    for image, image_path in zip(document["images"], paths, strict=True):
        size = int(image.get("width") or 0), int(image.get("height") or 0)
        labels = Labels.from_rows(objects[image["id"]])
        samples.append(Sample(image_path, labels, size if all(size) else None))
    coordinates = [abs(x) for rows in objects.values() for row in rows for x in row.box]
    if 0 < max(coordinates, default=0) <= MAX_NORMALIZED_COORDINATE:
        raise UserError(f"{path}: its boxes are fractions of the image, but COCO's are in pixels")
    samples = resolve_orientations(path, samples, account, is_upright=is_label_studio)
    log_image_set(samples, account)
    return ImageSet(path, samples, tuple(dict.fromkeys(names.values())))


def _parse_box(entry: dict[str, Any]) -> Box:
    polygons = entry.get("segmentation")
    if not entry.get("bbox") and isinstance(polygons, list) and polygons:
        points = np.hstack(polygons).astype(float).reshape(-1, 2)
        (x1, y1), (x2, y2) = points.min(0), points.max(0)
        return x1, y1, x2, y2
    x, y, width, height = map(float, entry["bbox"])
    attributes = entry.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    return enclose_rotated_box((x, y, x + width, y + height), float(degrees or 0))


def _list_roots(path: Path) -> list[Path]:
    """List the image directories of COCO's own layout and of the common exporters."""
    parent, split = path.parent, path.stem.removeprefix("instances_")
    above = parent.parent if parent.name not in ("", "..") else parent / ".."
    beside = [parent, parent / "images", parent / "JPEGImages"]
    return [
        *beside,
        above / split,
        above / "images" / split,
        above / "images",
        above / "JPEGImages",
    ]


def write_coco(
    path: Path, samples: Sequence[Sample], classes: Sequence[str], description: str
) -> None:
    """Write the variant that CVAT imports. The images must be in `images/` beside `path`."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(samples, 1):
        assert sample.labels
        assert sample.size
        sides = dict(zip(("width", "height"), sample.size, strict=True))
        images.append({"id": image_id, "file_name": sample.path.name, **sides})
        labels = sample.labels
        rows = zip(labels.names, labels.boxes.tolist(), labels.ignored.tolist(), strict=True)
        for name, (x1, y1, x2, y2), ignored in rows:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": classes.index(name) + 1,
                    "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                    "area": round((x2 - x1) * (y2 - y1), 2),
                    "segmentation": [],
                    "iscrowd": int(ignored),
                }
            )
    document = {
        "info": {"description": description},
        "licenses": [],
        "categories": [{"id": i, "name": n, "supercategory": ""} for i, n in enumerate(classes, 1)],
        "images": images,
        "annotations": annotations,
    }
    write_atomically(path, json.dumps(document, indent=1).encode())
