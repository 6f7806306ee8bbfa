"""The steps that the readers of annotation formats share."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.image_file import read_exif_orientation, read_image
from kd_vision.data.sample import Sample
from kd_vision.utils.errors import UserError

Box = tuple[float, float, float, float]
BOX_OVERSHOOT = 1.02  # of an image's side, which a box may reach and still count as inside


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8: save it with that encoding") from error


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned box around `box`, rotated about its center as in CVAT."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = abs(x2 - x1), abs(y2 - y1)
    half_x, half_y = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - half_x, y - half_y, x + half_x, y + half_y


def check_label_coverage(
    source: Path,
    images: Sequence[Path],
    annotated: Collection[Path],
    orphans: Sequence[Path],
    account: SourceAccount,
    min_fraction: float = 0.5,
) -> None:
    """Count images without a label file, and label files without an image (`orphans`).

    The former are background images, unless they are too many or the orphans may be theirs.
    """
    unannotated = [image for image in images if image not in annotated]
    counts = f"{len(unannotated)} of the {len(images)} images of {source} have no label file"
    if unannotated and orphans:
        raise UserError(
            f"{counts} (such as {unannotated[0]}), and {len(orphans)} label files match no image "
            f"(such as {orphans[0]}): give each pair the same name, or remove those label files"
        )
    if unannotated and len(images) - len(unannotated) < max(1, min_fraction * len(images)):
        raise UserError(
            f"{counts}, such as {unannotated[0]}: remove the unlabelled images, or add empty label "
            "files for those without objects"
        )
    for image in unannotated:
        account.add_item("images without a label file, taken as background", image.name)
    for orphan in orphans:
        account.add_item("label files without an image skipped", orphan.name)


def resolve_orientations(
    source: Path, samples: Sequence[Sample], account: SourceAccount, is_upright: bool = False
) -> list[Sample]:
    """Decide whether the boxes of images with an EXIF orientation refer to the stored pixels.

    The annotated size shows that for a quarter turn. A half turn follows the set's other images.
    `is_upright` is for tools that annotate the upright image, but record the stored size.
    """
    orientations = [read_exif_orientation(sample.path) for sample in samples]
    transposed = {
        index: read_image(sample.path).shape[1::-1]
        for index, sample in enumerate(samples)
        if orientations[index] > 4 and sample.size and sample.size[0] != sample.size[1]
    }
    has_stored_size = [i for i, size in transposed.items() if samples[i].size == size[::-1]]
    fits_upright, fits_stored = (
        all(_fits_size(samples[i], transposed[i][::step]) for i in has_stored_size)
        for step in (1, -1)
    )
    uses_stored_pixels = fits_stored and not (is_upright and fits_upright)
    if not (fits_upright or fits_stored):
        raise UserError(
            f"{source}: the boxes of EXIF-rotated images such as "
            f"{samples[has_stored_size[0]].path} fit neither the upright nor the stored pixels: "
            "apply the rotation, and export again"
        )
    resolved = list(samples)
    for index in has_stored_size:
        size = samples[index].size if uses_stored_pixels else transposed[index]
        resolved[index] = replace(samples[index], size=size, apply_exif=not uses_stored_pixels)
    set_uses_stored_pixels = uses_stored_pixels and 0 < len(has_stored_size) == len(transposed)
    for index, orientation in enumerate(orientations):
        if orientation > 1:
            if index not in transposed:
                resolved[index] = replace(samples[index], apply_exif=not set_uses_stored_pixels)
            pixels = "upright image" if resolved[index].apply_exif else "stored pixels"
            account.add_item(
                f"EXIF-rotated images, with boxes on the {pixels}", samples[index].path.name
            )
    return resolved


def _fits_size(sample: Sample, size: Sequence[int]) -> bool:
    assert sample.labels
    return bool((sample.labels.boxes[:, 2:] <= np.multiply(size, BOX_OVERSHOOT)).all())


def log_image_set(samples: Sequence[Sample], account: SourceAccount) -> None:
    box_count = sum(len(sample.labels.names) for sample in samples if sample.labels)
    account.log_summary(f"{len(samples)} images with {box_count} boxes")
