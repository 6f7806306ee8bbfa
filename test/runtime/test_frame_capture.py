import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import load_image

from kd_vision import Detector, UserError
from kd_vision.data.sources import read_frames
from kd_vision.runtime import frame_capture
from kd_vision.runtime.frame_capture import FrameCapture
from kd_vision.runtime.stream import FrameTask, create_class_mask
from kd_vision.runtime.tracking import Tracker

NAMES = ("astronaut", "chelsea", "coffee")


def save_frames(capture, *names):
    for name in names:
        capture.submit_frame("/front/image_raw", load_image(name)).result()


def test_captured_frames_are_a_source_without_near_duplicates(tmp_path):
    capture = FrameCapture(str(tmp_path / "new/captures"), 10, pytest.fail, 0)
    save_frames(capture, *NAMES, "astronaut")
    capture.submit_frame("/front/image_raw", load_image("coffee") ^ 1).result()
    frames = list(read_frames([tmp_path / "new/captures"]))
    assert capture.saved_counts == {"/front/image_raw": 3}
    for frame, name in zip(frames, NAMES, strict=True):
        assert frame.source.name.startswith("front-image_raw-20")
        assert np.abs(frame.image - load_image(name).astype(int)).mean() < 3


def test_quota_counts_earlier_files_deletes_none_and_resumes_when_they_are_removed(tmp_path):
    (tmp_path / "earlier.jpg").write_bytes(bytes(990_000))
    warnings = []
    capture = FrameCapture(str(tmp_path), 1, warnings.append, 0)
    save_frames(capture, *NAMES)
    assert [path.name for path in tmp_path.iterdir()] == ["earlier.jpg"]
    assert warnings == [f"Capturing is paused: {tmp_path} has reached capture_quota_mb (1)"]
    shutil.rmtree(tmp_path)
    save_frames(capture, *NAMES)
    assert (len(list(tmp_path.iterdir())), capture.pause_reason) == (3, "")


def test_capturing_pauses_before_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    save_frames(capture := FrameCapture(str(tmp_path), 10, print, 0), "coffee")
    assert "under 256 MB free" in capture.pause_reason
    assert not list(tmp_path.iterdir())


def test_frames_are_skipped_while_the_disk_blocks_and_within_the_interval(tmp_path, monkeypatch):
    is_writable, image = threading.Event(), load_image("coffee")
    monkeypatch.setattr(frame_capture, "write_atomically", lambda *_: is_writable.wait(60))
    capture = FrameCapture(str(tmp_path), 10, pytest.fail, 3600)
    job = capture.submit_frame("front", image)
    assert capture.submit_frame("rear", image) is None
    is_writable.set()
    job.result()
    assert capture.submit_frame("front", image) is None
    assert capture.submit_frame("rear", image)
    capture.close()


def test_capture_directory_that_is_a_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write to capture_directory"):
        FrameCapture(str(tmp_path / "file"), 10, print)


def test_frame_is_uncertain_if_a_published_class_scores_near_the_threshold_or_flickers():
    detector, image = Detector(size=256, score=0.01), load_image("astronaut")
    score = float(detector(image).scores[0])

    def is_uncertain(threshold, name="person", frame=image, tracker=None):
        mask = create_class_mask(detector, [name], "classes")
        task = FrameTask(detector.with_options(256, threshold), frame, mask, tracker, 0, True)
        return task.run()[1]

    assert is_uncertain(0.95 * score)
    assert is_uncertain(min(1, 1.05 * score))
    assert not is_uncertain(0.95 * score, "zebra")
    tracker, frames = Tracker(), [image] * 3 + [np.zeros_like(image)]
    flags = [is_uncertain(0.8 * score, frame=frame, tracker=tracker) for frame in frames]
    assert flags == [False, False, False, True]
