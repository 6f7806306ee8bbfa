"""Saves frames as training images, in a background thread and within a disk quota."""

import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

import cv2

from kd_vision.runtime.duplicate_filter import DuplicateFilter
from kd_vision.utils.array_types import Image
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError, describe_error

MIN_INTERVAL_SECONDS = 2.0
JPEG_QUALITY = 95
MEGABYTE = 10**6
MIN_FREE_MEGABYTES = 256
LOWEST_PRIORITY = 19


class FrameCapture:
    def __init__(
        self,
        directory: str,
        quota_megabytes: float,
        log_warning: Callable[[str], object],
        min_interval_seconds: float = MIN_INTERVAL_SECONDS,
    ) -> None:
        self._directory = Path(os.path.expanduser(directory)).absolute()  # noqa: PTH111
        self._quota_megabytes, self._log_warning = quota_megabytes, log_warning
        self._min_interval_seconds = min_interval_seconds
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
            self._used_bytes = self._count_used_bytes()
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write to capture_directory {directory}: {error}") from error
        self._executor = ThreadPoolExecutor(1, initializer=_lower_thread_priority)
        self._job: Future[None] | None = None
        self._submitted_at: dict[str, float] = {}
        self._duplicate_filters: defaultdict[str, DuplicateFilter] = defaultdict(DuplicateFilter)
        self.saved_counts: Counter[str] = Counter()  # by camera
        self.pause_reason = ""

    def submit_frame(self, camera: str, image: Image) -> "Future[None] | None":
        """Return at once, with None if the frame is skipped. `image` must not change afterwards."""
        now = time.monotonic()
        is_due = now - self._submitted_at.get(camera, -math.inf) >= self._min_interval_seconds
        if not is_due or (self._job and not self._job.done()):
            return None
        self._submitted_at[camera] = now
        self._job = self._executor.submit(self._try_saving_frame, camera, image)
        return self._job

    def close(self) -> None:
        self._executor.shutdown()

    def _try_saving_frame(self, camera: str, image: Image) -> None:
        try:
            self._save_frame(camera, image)
        except Exception as error:  # the executor would discard it
            if not self.pause_reason:
                self._log_warning(f"Capturing is paused: {describe_error(error)}")
            self.pause_reason = describe_error(error)
        else:
            self.pause_reason = ""

    def _save_frame(self, camera: str, image: Image) -> None:
        is_encoded, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        if not is_encoded:
            raise UserError(f"JPEG cannot store a {image.shape[1]}x{image.shape[0]} frame")
        self._check_disk_space(len(content))
        if self._duplicate_filters[camera](image):
            prefix = re.sub(r"\W+", "-", camera).strip("-")[-100:]
            name = f"{prefix}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}.jpg"
            write_atomically(self._directory / name, content.tobytes())
            self._used_bytes += len(content)
            self.saved_counts[camera] += 1

    def _check_disk_space(self, byte_count: int) -> None:
        # The user may have moved the files, or the whole directory.
        self._directory.mkdir(parents=True, exist_ok=True)
        max_used_bytes = self._quota_megabytes * MEGABYTE - byte_count
        if self._used_bytes > max_used_bytes:
            self._used_bytes = self._count_used_bytes()
        if self._used_bytes > max_used_bytes:
            raise UserError(
                f"{self._directory} has reached capture_quota_mb ({self._quota_megabytes:g})"
            )
        if shutil.disk_usage(self._directory).free < MIN_FREE_MEGABYTES * MEGABYTE:
            raise UserError(f"the disk of {self._directory} has under {MIN_FREE_MEGABYTES} MB free")

    def _count_used_bytes(self) -> int:
        with os.scandir(self._directory) as entries:
            return sum(entry.stat().st_size for entry in entries if entry.is_file())


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # elsewhere, priorities are per process
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), LOWEST_PRIORITY)
