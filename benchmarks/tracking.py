"""The tracker's IDF1 on MOT15, and its cost per frame. Needs SciPy, for the metric."""

import argparse
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment  # type: ignore[import-not-found,import-untyped,unused-ignore]

from kd_vision import Detections, Detector
from kd_vision.data.sources import read_frames
from kd_vision.runtime.camera_motion import CameraMotionEstimator
from kd_vision.runtime.stream import FrameTask, create_class_mask
from kd_vision.runtime.tracking import Tracker
from kd_vision.utils.array_types import Array
from kd_vision.utils.boxes import pairwise_iou

# Frames per second, width and height.
SEQUENCES = {
    "ADL-Rundle-8": (30, 1920, 1080),
    "ETH-Bahnhof": (14, 640, 480),
    "KITTI-13": (10, 1242, 375),
    "PETS09-S2L1": (7, 768, 576),
}
VIDEO_SEQUENCE = "PETS09-S2L1"  # OpenCV's vtest.avi
SCORE_THRESHOLD = 0.8  # for the stored detections, which have scores from 0.5
MIN_IOU = 0.5


class IdentityScore(NamedTuple):
    true_positives: int
    box_count: int  # labelled and predicted
    id_count: int

    def __str__(self) -> str:
        return f"IDF1 {200 * self.true_positives / self.box_count:.1f}, {self.id_count} ids"


def read_mot_file(path: Path) -> Array:
    """Return rows of frame index, id, x1, y1, x2, y2 and score."""
    rows = np.loadtxt(path, delimiter=",")[:, :7]
    rows[:, 0] -= 1
    rows[:, 4:6] += rows[:, 2:4]
    return np.asarray(rows[rows[:, 6] > 0])  # a label with the score 0 is ignored


def compute_identity_score(labels: Array, results: Iterable[Detections]) -> IdentityScore:
    """IDF1 (Ristani et al., 2016) pairs labelled and predicted ids for the most overlaps."""
    overlaps: Counter[tuple[int, int]] = Counter()
    box_count, track_ids = len(labels), set()
    for index, detections in enumerate(results):
        assert detections.track_ids is not None
        objects = labels[labels[:, 0] == index]
        rows, columns = np.nonzero(pairwise_iou(objects[:, 2:6], detections.boxes) >= MIN_IOU)
        overlaps.update(
            zip(objects[rows, 1].astype(int), detections.track_ids[columns], strict=True)
        )
        box_count += len(detections)
        track_ids.update(detections.track_ids.tolist())
    matrix = np.zeros((int(labels[:, 1].max()) + 1, max(track_ids, default=0) + 1), int)
    for pair, count in overlaps.items():
        matrix[pair] = count
    true_positives = matrix[linear_sum_assignment(matrix, maximize=True)].sum()
    return IdentityScore(int(true_positives), box_count, len(track_ids))


def create_detections(boxes: Array, scores: Array) -> Detections:
    return Detections(boxes, scores, np.zeros(len(boxes), np.int64), np.full(len(boxes), "person"))


def track_stored_detections(rows: Array, fps: int, width: int, height: int) -> Iterator[Detections]:
    """The images are blank, so the tracker gets no camera motion from them."""
    tracker, image = Tracker(), np.zeros((height, width, 3), np.uint8)
    for index in range(int(rows[:, 0].max()) + 1):
        frame_rows = rows[rows[:, 0] == index]
        detections = create_detections(frame_rows[:, 2:6], frame_rows[:, 6])
        tracked = tracker.update(detections, SCORE_THRESHOLD, index / fps, image)
        yield tracked[tracked.scores >= SCORE_THRESHOLD]


def measure_stored_detections(directory: Path) -> None:
    scores = []
    for name, properties in SEQUENCES.items():
        labels, rows = (read_mot_file(directory / name / f"{stem}.txt") for stem in ("gt", "det"))
        scores.append(compute_identity_score(labels, track_stored_detections(rows, *properties)))
        print(f"{name}: {scores[-1]}")
    print(f"All stored detections: {IdentityScore(*map(sum, zip(*scores, strict=True)))}")


def measure_video(directory: Path, video: Path, detector: Detector) -> None:
    tracker, class_mask = Tracker(), create_class_mask(detector, ["person"], "the benchmark")
    results, early_ids = [], set()
    for frame in read_frames([video]):
        stamp = frame.number / (frame.fps or 1)
        results.append(
            FrameTask(detector, frame.image, class_mask, tracker, stamp).run().detections
        )
        if stamp < 20:
            early_ids.update(results[-1].format_track_ids())
    score = compute_identity_score(read_mot_file(directory / VIDEO_SEQUENCE / "gt.txt"), results)
    print(f"{video.name} at size {detector.size}: {score}; {len(early_ids)} in the first 20 s")


def measure_cost(video: Path) -> None:
    """Thread CPU time at 640x480 with ten objects, under a pan of 58 pixels a frame."""
    scene = cv2.resize(next(read_frames([video])).image, (698, 480))
    images = [np.ascontiguousarray(scene[:, left : left + 640]) for left in (0, 58)]
    boxes = np.array([(60 * i + 60, 30 * i, 60 * i + 90, 30 * i + 80) for i in range(10)], float)
    tracker, estimator, seconds = Tracker(), CameraMotionEstimator(), []
    for index in range(1000):
        detections = create_detections(boxes - index % 2 * np.array([58, 0] * 2), np.ones(10))
        times = [time.thread_time()]
        estimator.estimate_motion(images[index % 2])
        times.append(time.thread_time())
        tracker.update(detections, 0.5, index / 15, images[index % 2])
        seconds.append(np.diff([*times, time.thread_time()]))
    motion, total = (1000 * median(column) for column in zip(*seconds, strict=True))
    print(f"Camera motion: {motion:.2f} ms a frame; tracking, including it: {total:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds SEQUENCE/det.txt and SEQUENCE/gt.txt")
    parser.add_argument("--video", type=Path, metavar="vtest.avi")
    parser.add_argument("--sizes", type=int, nargs="*", default=[416, 640])
    args = parser.parse_args()
    cv2.setNumThreads(1)
    measure_stored_detections(args.directory)
    if args.video:
        measure_cost(args.video)
        for size in args.sizes:
            measure_video(args.directory, args.video, Detector(size=size, threads=1))


if __name__ == "__main__":
    main()
