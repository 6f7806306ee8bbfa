"""A teacher's outputs on disk, so that it runs once per image and TTA transform.

An entry's path contains the teacher's fingerprint and the image's digest, so a changed teacher or
image never hits a stale entry. Each entry is written atomically.
"""

from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.labeling.tta import TtaTransform
from kd_vision.training.teachers.base import TeacherOutput
from kd_vision.utils.atomic import write_atomically

FORMAT_VERSION = 1
STORED_KEYS = {"boxes": "boxes", "logits": "logits", "features": "features", "feature_map": "map"}


class TeacherCache:
    def __init__(self, fingerprint: str, directory: Path) -> None:
        self._directory = directory / f"teacher-v{FORMAT_VERSION}" / fingerprint

    def has_entry(self, image: ImageRecord, transform: TtaTransform) -> bool:
        return self._get_path(image, transform).is_file()

    def read_entry(self, image: ImageRecord, transform: TtaTransform) -> TeacherOutput | None:
        """Return None if the entry is missing or corrupt."""
        try:
            tensors = safetensors.numpy.load(self._get_path(image, transform).read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None
        return TeacherOutput(**{field: tensors[key] for field, key in STORED_KEYS.items()})

    def write_entry(
        self, image: ImageRecord, transform: TtaTransform, output: TeacherOutput
    ) -> None:
        tensors = {key: getattr(output, field) for field, key in STORED_KEYS.items()}
        write_atomically(self._get_path(image, transform), safetensors.numpy.save(tensors))

    def _get_path(self, image: ImageRecord, transform: TtaTransform) -> Path:
        # The size distinguishes an EXIF-rotated image from the same file read as it is stored.
        parts = [image.digest, "x".join(map(str, image.size))]
        if transform.region != (0, 0, *image.size):
            parts += map(str, transform.region)
        if transform.flipped:
            parts.append("mirrored")
        return self._directory.joinpath(image.digest[:2], f"{'-'.join(parts)}.safetensors")
