import cv2
import numpy as np
from support import load_image, read_lines, run_expecting_error, run_expecting_success

from kd_vision.data.formats.video import write_video


def test_detect_tracks_the_given_classes_in_each_recording_separately(tmp_path):
    scene = np.hstack([load_image("astronaut"), cv2.resize(load_image("chelsea"), (768, 512))])
    videos = [tmp_path / "a.mp4", tmp_path / "b.mp4"]
    for video in videos:
        write_video(
            video, ((np.pad(scene, ((0, 0), (x, 90 - x), (0, 0))), 15) for x in (0, 45, 90))
        )
    output = tmp_path / "tracks.jsonl"
    run_expecting_success("detect", *videos, "--track", "--classes", "Person", "--output", output)
    lines = [line["detections"] for line in read_lines(output)]
    assert {row["class"] for rows in lines for row in rows} == {"person"}
    ids = [rows[0]["id"] for rows in lines]
    assert ids == [ids[0]] * 3 + [ids[3]] * 3
    assert 0 < ids[0] < ids[3]
    assert "person #" in run_expecting_success("detect", videos[0], "--track")
    error = run_expecting_error("detect", videos[0], "--classes", "unicorn")
    assert "--classes names 'unicorn', which the model lacks" in error
