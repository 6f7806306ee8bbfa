"""Writes the results of `detect`: JSON lines, a video, or annotated images."""

import json
import mimetypes
import re
from collections.abc import Iterable
from pathlib import Path

from kd_vision.data.formats.bag import is_bag
from kd_vision.data.formats.video import VIDEO_SUFFIXES, write_video
from kd_vision.data.image_file import ANNOTATED_SUFFIX, IMAGE_SUFFIXES, write_image
from kd_vision.data.sample import Frame
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import draw_detections
from kd_vision.utils.atomic import atomic_output_path
from kd_vision.utils.errors import UserError
from kd_vision.utils.outputs import OutputGuard

IMAGE_SEQUENCE_FPS = 2.0  # for a video made from image files
MAX_FPS = 240.0
# A new output with one of these suffixes is meant as a file, so it is not made a directory.
FILE_SUFFIXES = {*mimetypes.types_map, *IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".yaml", ".yml", ".ndjson"}

Results = Iterable[tuple[Frame, Detections]]


def write_results(output: Path, results: Results, guard: OutputGuard) -> None:
    """The suffix of `output` selects the format."""
    suffix = "" if output.is_dir() else output.suffix.lower()
    if suffix == ".jsonl":
        _write_lines(guard.check_path(output), results)
    elif suffix == ".mp4":
        frames = ((draw_detections(f.image, d), _get_output_fps(f)) for f, d in results)
        write_video(guard.check_path(output), frames)
    elif not output.is_dir() and (suffix in FILE_SUFFIXES or is_bag(output) or output.exists()):
        raise UserError(f"--output {output} must be a .jsonl file, an .mp4 file or a directory")
    else:
        _write_images(output, results, guard)


def _get_output_fps(frame: Frame) -> float:
    return round(min(frame.fps or 0, MAX_FPS), 2) or IMAGE_SEQUENCE_FPS


def _write_lines(path: Path, results: Results) -> None:
    with atomic_output_path(path) as partial_path, partial_path.open("w") as file:
        for frame, detections in results:
            rows = [
                {"class": name, "score": round(score, 4), "box": [round(x, 2) for x in box]}
                for name, score, box in detections.rows()
            ]
            if detections.track_ids is not None:
                for row, track_id in zip(rows, detections.track_ids.tolist(), strict=True):
                    row["id"] = track_id
            line = {"source": str(frame.source), "frame": frame.number, "detections": rows}
            print(json.dumps(line | {"topic": frame.topic} if frame.topic else line), file=file)


def _write_images(directory: Path, results: Results, guard: OutputGuard) -> None:
    used_names: set[str] = set()
    for frame, detections in results:
        stem = frame.source.resolve().stem + re.sub(r"\W", "-", frame.topic)
        name = stem = stem + (f"-{frame.number:06}" if frame.fps else "")
        while name.casefold() in used_names:
            name = f"{stem}-{len(used_names)}" if name == stem else f"{name}-"
        used_names.add(name.casefold())
        path = guard.check_path(directory / f"{name}{ANNOTATED_SUFFIX}")
        write_image(path, draw_detections(frame.image, detections))
