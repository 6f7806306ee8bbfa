"""Reads and writes video files, with OpenCV: PyAV's wheels bundle the GPL's x264 and x265."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2

from kd_vision.data.paths import link_with_plain_name
from kd_vision.data.sample import FrameDecoder, Recording
from kd_vision.utils.array_types import Image
from kd_vision.utils.atomic import atomic_output_path
from kd_vision.utils.errors import UserError
from kd_vision.utils.outputs import MEDIA_SIGNATURE

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})
DEFAULT_FPS = 30.0  # if the file declares none
# OpenCV reports a corrupt packet and the end of the file alike, so only many failures end reading.
MAX_CONSECUTIVE_FAILURES = 1000


@contextmanager
def _open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    with link_with_plain_name(path) as link:
        capture = cv2.VideoCapture(str(link), cv2.CAP_FFMPEG)
        try:
            yield capture
        finally:
            capture.release()


def read_video(path: Path) -> Recording:
    with _open_video(path) as capture:
        if _grab_next_frame(capture) is None:
            raise UserError(f"{path} is not a readable video")
        count, fps = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
    fps = fps if fps > 0 else DEFAULT_FPS
    return Recording(path, "", max(int(count), 0), fps, partial(_iter_decoders, path))


def _grab_next_frame(capture: cv2.VideoCapture) -> int | None:
    """Return the number of corrupt frames before the next one, or None at the end of the file."""
    return next((count for count in range(MAX_CONSECUTIVE_FAILURES) if capture.grab()), None)


def _iter_decoders(path: Path) -> Iterator[FrameDecoder]:
    def decode_frame(is_grabbed: bool) -> Image:
        success, image = capture.retrieve() if is_grabbed else (False, None)
        if not success or image is None:
            raise UserError("it cannot be decoded")
        return image

    with _open_video(path) as capture:
        while (corrupt_count := _grab_next_frame(capture)) is not None:
            yield from [partial(decode_frame, False)] * corrupt_count
            yield partial(decode_frame, True)


def write_video(path: Path, frames: Iterable[tuple[Image, float]]) -> None:
    """Write an MP4 file at the first frame's size and frame rate. Other sizes are letterboxed."""
    writer, frame_count = cv2.VideoWriter(), 0
    with atomic_output_path(path) as partial_path, link_with_plain_name(partial_path) as link:
        try:
            for image, fps in frames:
                if not writer.isOpened():
                    height, width = (max(2, side // 2 * 2) for side in image.shape[:2])
                    codec = cv2.VideoWriter.fourcc(*"mp4v")
                    if not writer.open(str(link), cv2.CAP_FFMPEG, codec, fps, (width, height)):
                        raise UserError(f"cannot write a {width}x{height} video to {path}")
                scale = min(height / image.shape[0], width / image.shape[1])
                resized = cv2.resize(image, [max(1, round(n * scale)) for n in image.shape[1::-1]])
                margins = 0, height - resized.shape[0], 0, width - resized.shape[1]
                writer.write(cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT))
                frame_count += 1
        finally:
            writer.release()
        # OpenCV does not report a failed write. The index is written last, so it shows one.
        with _open_video(partial_path) as capture:
            if capture.get(cv2.CAP_PROP_FRAME_COUNT) != frame_count:
                raise UserError(
                    f"cannot write all {frame_count} frames to {path}: is the disk full?"
                )
        with partial_path.open("ab") as file:
            file.write(MEDIA_SIGNATURE)
