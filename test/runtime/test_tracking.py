from itertools import product

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import load_image

from kd_vision.runtime.assignment import assign_columns
from kd_vision.runtime.camera_motion import CameraMotionEstimator
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.tracking import Tracker

BLANK_IMAGE = np.zeros((120, 1000, 3), np.uint8)


def create_detections(boxes, scores, class_ids):
    class_ids = np.array(class_ids, int)
    return Detections(boxes, np.array(scores), class_ids, class_ids.astype(str))


def track_objects(tracker, stamp, *objects):
    """Each object is its left edge, its score and its class. All are 40 by 80."""
    lefts, scores, class_ids = np.reshape(objects, (-1, 3)).T
    boxes = np.add(lefts[:, None] * [1, 0, 1, 0], [0, 0, 40, 80])
    return tracker.update(create_detections(boxes, scores, class_ids), 0.5, stamp, BLANK_IMAGE)


def update_tracker(tracker, stamp, *objects):
    return track_objects(tracker, stamp, *objects).track_ids.tolist()


@given(st.integers(0, 99), st.sampled_from([10, 30, 60]))
def test_two_objects_that_cross_keep_their_ids_at_any_frame_rate(seed, rate):
    tracker, random = Tracker(), np.random.default_rng(seed)
    for stamp in np.cumsum(random.uniform(0.7, 1.3, 2 * rate)) / rate:
        first, second = np.array([150 * stamp, 300 - 150 * stamp]) + random.normal(0, 0.5, 2)
        ids = update_tracker(tracker, stamp, (first, 0.9, 0), (second, 0.8, 0))
    assert ids == [1, 2]


@pytest.mark.parametrize(("rate", "step"), [(0.2, 10), (1, 30), (10, 40), (30, 25)])
def test_slow_camera_or_fast_object_keeps_one_id(rate, step):
    tracker = Tracker()
    assert {update_tracker(tracker, i / rate, (step * i, 0.9, 0))[0] for i in range(12)} == {1}


def test_low_confidence_detection_extends_a_track_but_starts_none():
    tracker = Tracker()
    for step in range(40):
        score = 0.9 if step < 3 else 0.2
        assert update_tracker(tracker, step / 10, (5 * step, score, 0), (900, 0.2, 0)) == [1, 0]


def test_occluded_track_is_extrapolated_and_then_expires():
    tracker = Tracker()
    for step in range(30):
        visible = [(10 * step, 0.9, 0)] * (not 10 <= step < 20)
        assert update_tracker(tracker, step / 10, *visible) == [1] * len(visible)
    update_tracker(tracker, 3.0)
    assert update_tracker(tracker, 6.0, (600, 0.9, 0)) == [2]


def test_object_that_enters_does_not_take_the_id_of_one_that_left():
    tracker = Tracker()
    for step in range(12):
        update_tracker(tracker, step / 10, *[(45 - 5 * step, 0.9, 0)] * (step < 10))
    assert update_tracker(tracker, 1.3, (0, 0.9, 0)) == [2]


def test_jump_back_in_time_or_another_frame_size_gives_a_new_id():
    tracker = Tracker()
    ids = [update_tracker(tracker, stamp, (0, 0.9, 0)) for stamp in (5, 5, 5.1, 1)]
    assert ids == [[1], [1], [1], [2]]
    detections = create_detections(np.array([[0, 0, 40, 80]]), [0.9], [0])
    assert tracker.update(detections, 0.5, 1.1, BLANK_IMAGE[:100]).track_ids.tolist() == [3]


def test_track_survives_class_changes_and_publishes_its_most_likely_class():
    tracker, class_ids = Tracker(), [7, 7, 2, 7, 5, 7] + [2] * 6
    results = [track_objects(tracker, i / 15, (3 * i, 0.9, c)) for i, c in enumerate(class_ids)]
    assert {result.track_ids[0] for result in results} == {1}
    assert [result.class_ids[0] for result in results] == [7] * 7 + [2] * 5
    assert [result.names[0] for result in results] == ["7"] * 7 + ["2"] * 5


def test_overlapping_objects_of_two_classes_keep_separate_ids():
    tracker = Tracker()
    for step in range(10):
        objects = (3 * (step % 2), 0.9, 0), (3 - 3 * (step % 2), 0.8, 1)
        assert update_tracker(tracker, step / 15, *objects) == [1, 2]


@pytest.mark.parametrize("flicker", [[], [(100, 0.3, 4)], [(100, 0.9, 5)]])
def test_stable_track_that_is_missed_or_changes_class_flickers_once(flicker):
    tracker, reports = Tracker(), []
    for step in range(6):
        update_tracker(tracker, step / 10, *([(100, 0.9, 4)] if step < 4 else flicker))
        reports.append(tracker.flickering_class_ids)
    assert reports == [[], [], [], [], [4], []]


@pytest.mark.parametrize("focal", [320, 550, 900])
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["pitch", "yaw", "roll"])
def test_sudden_turn_of_90_degrees_a_second_at_15_hz_keeps_every_id(axis, focal):
    scene, tracker = cv2.resize(load_image("astronaut"), (640, 480)), Tracker()
    matrix = np.array([[focal, 0, 320], [0, focal, 240], [0, 0, 1]])
    centers = np.array([[[x, y] for x in (220, 290, 360, 430) for y in (200, 300)]], float)
    for index, step in enumerate([0, 0, 0, 0, 1, 2, 2, 1, 0, -1, -1]):
        rotation = cv2.Rodrigues(np.radians(6 * step) * np.eye(3)[axis])[0]
        homography = matrix @ rotation @ np.linalg.inv(matrix)
        image = cv2.warpPerspective(scene, homography, (640, 480), borderMode=cv2.BORDER_REFLECT)
        moved = cv2.perspectiveTransform(centers, homography)[0]
        boxes = np.hstack([moved, moved]) + np.array([-12, -30, 12, 30])
        tracked = tracker.update(
            create_detections(boxes, [0.9] * 8, [0] * 8), 0.5, index / 15, image
        )
        assert tracked.track_ids.tolist() == list(range(1, 9))


def test_camera_motion_ignores_a_moving_object_and_a_featureless_scene():
    estimator, scene = CameraMotionEstimator(), cv2.resize(load_image("coffee"), (640, 480))
    for left in (100, 160):
        image = scene.copy()
        image[100:400, left : left + 150] = load_image("astronaut")[:300, 150:300]
        homography = estimator.estimate_motion(image)
    points = np.array([[[100.0, 100], [540, 380]]])
    np.testing.assert_allclose(cv2.perspectiveTransform(points, homography), points, atol=4)
    estimator.reset()
    for level in (0, 100, 100):
        assert estimator.estimate_motion(np.full((2, 3000, 3), level, np.uint8)) is None


@given(st.integers(0, 9999))
def test_assignment_has_the_cost_of_an_exhaustive_search(seed):
    random = np.random.default_rng(seed)
    costs = {
        row: {column: random.uniform(0, 10) for column in range(4) if random.random() < 0.7}
        for row in range(5)
    }

    def compute_total(columns):
        used = [column for column in columns if column is not None]
        is_valid = len(set(used)) == len(used)
        return sum(costs[row].get(c, 10) for row, c in enumerate(columns)) if is_valid else np.inf

    matches = assign_columns(costs, 10)
    expected = min(map(compute_total, product(*([None, *edges] for edges in costs.values()))))
    assert compute_total([matches.get(row) for row in costs]) == pytest.approx(expected)
