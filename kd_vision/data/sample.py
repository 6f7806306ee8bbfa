"""The types that every source is read into."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.image_file import read_image
from kd_vision.utils.array_types import Array, Boxes, Image
from kd_vision.utils.errors import UserError


class Label(NamedTuple):
    name: str
    box: tuple[float, float, float, float]  # any two opposite corners
    ignored: bool = False


@dataclass(frozen=True)
class Labels:
    """The annotated objects of one image."""

    boxes: Boxes
    names: tuple[str, ...]
    ignored: Array  # (n,) bool: crowds and difficult objects, which evaluation and the loss ignore

    @classmethod
    def from_rows(cls, labels: Iterable[Label]) -> "Labels":
        """Raises ValueError for a box that is not finite."""
        rows = list(labels)
        corners = np.array([row.box for row in rows], np.float32).reshape(-1, 2, 2)
        if not np.isfinite(corners).all():
            box = next(row.box for row in rows if not np.isfinite(np.float32(row.box)).all())
            raise ValueError(f"the box {box} is not finite")
        ignored = np.array([row.ignored for row in rows], bool)
        return cls(np.sort(corners, 1).reshape(-1, 4), tuple(row.name for row in rows), ignored)


@dataclass(frozen=True)
class Sample:
    """An image file, with its labels if it has any."""

    path: Path
    labels: Labels | None = None
    size: tuple[int, int] | None = None  # the width and height that the annotations refer to
    apply_exif: bool = True  # false if the annotations refer to the stored pixels

    def read(self) -> Image:
        image = read_image(self.path, self.apply_exif)
        height, width = image.shape[:2]
        if self.size and self.size != (width, height):
            raise UserError(
                f"{self.path} is {width}x{height}, but its labels are for "
                f"{self.size[0]}x{self.size[1]}: export the labels and the images together"
            )
        return image


class Frame(NamedTuple):
    """A decoded image and its origin."""

    source: Path
    number: int  # in a recording; 0 for an image
    image: Image
    fps: float | None = None  # a recording's frames per second
    topic: str = ""  # in a bag


@dataclass(frozen=True)
class ImageSet:
    """The images of one source. Objects outside `classes` are unlabelled, not absent."""

    source: Path
    samples: list[Sample]
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in self.classes:
            if not name or any(unicodedata.category(character) == "Cc" for character in name):
                raise UserError(
                    f"{self.source}: the class name {name!r} is empty or has a control character"
                )

    def iter_images(self, samples: Sequence[Sample]) -> Iterator[tuple[Sample, Image]]:
        """Decode `samples`. In an unlabelled directory, unreadable ones are skipped and counted."""
        account, errors = SourceAccount(self.source), []
        for sample in samples:
            try:
                image = sample.read()
            except (UserError, PermissionError) as error:
                errors.append(error)
                if self.classes or len(errors) == len(samples):
                    raise errors[0] from None
                account.add_item("unreadable images skipped", error)
                continue
            yield sample, image
        if errors:
            account.log_summary(f"decoded {len(samples) - len(errors)} of {len(samples)} images")

    def iter_frames(self) -> Iterator[Frame]:
        return (Frame(sample.path, 0, image) for sample, image in self.iter_images(self.samples))


FrameDecoder = Callable[[], Image]  # valid until the iterator advances


@dataclass(frozen=True)
class Recording:
    """A video, or one camera of a bag. It is streamed, and never loaded completely."""

    source: Path
    topic: str
    count: int  # as declared by the file
    fps: float
    iter_decoders: Callable[[], Iterator[FrameDecoder]]

    def __str__(self) -> str:
        return f"{self.source} {self.topic}".strip()

    @property
    def stem(self) -> str:
        """A prefix for file names."""
        return re.sub(r"[^\w-]+", "-", self.source.resolve().stem + self.topic)[-100:]

    def iter_frames(self, is_requested: Callable[[int], bool] = lambda _: True) -> Iterator[Frame]:
        """Yield the requested frame numbers. As in the node, a corrupt frame is skipped."""
        account, decoded_count, frame_count = SourceAccount(self), 0, 0
        unrequested_count = 0
        for number, decode in enumerate(self.iter_decoders()):
            frame_count += 1
            if not is_requested(number):
                unrequested_count += 1
                continue
            try:
                image = decode()
            except UserError as error:
                account.add_item("unreadable frames skipped", f"frame {number}: {error}")
                continue
            decoded_count += 1
            yield Frame(self.source, number, image, self.fps, self.topic)
        if not decoded_count:
            raise UserError(f"{self} has no readable frame: {''.join(account.format_items())}")
        summary = f"decoded {decoded_count} of {self.count or frame_count} frames"
        if unrequested_count:
            summary += f"; {unrequested_count} not sampled"
        if frame_count < self.count:
            summary += f"; {self.count - frame_count} are declared but missing from the file"
        account.log_summary(summary)
