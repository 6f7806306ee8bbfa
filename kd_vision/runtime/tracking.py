"""Multi-object tracking, for a camera that may move.

As in ByteTrack (Zhang et al., 2022), high-confidence detections are matched first and start tracks,
and low-confidence ones only extend confirmed tracks. The cost of a match is a heavy-tailed negative
log-likelihood, and not an IoU, so that a fast or long-occluded object needs no overlap.
"""

import math
from collections import defaultdict
from statistics import median

import numpy as np

from kd_vision.runtime.assignment import assign_columns
from kd_vision.runtime.camera_motion import CameraMotionEstimator
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.track import MEASUREMENT_VARIANCE, Measurement, Track
from kd_vision.utils.array_types import Array, Image

DEFAULT_FRAME_SECONDS = 1 / 30  # between frames with equal timestamps
HIGH_CONFIDENCE_MAX_COST, LOW_CONFIDENCE_MAX_COST = 11.0, 6.5
TAIL_WEIGHT = 4.0  # the cost is quadratic up to about this many variances, and logarithmic beyond
LOG_WIDTH_VARIANCE, LOG_HEIGHT_VARIANCE = 0.24**2, 0.15**2
UNCERTAINTY_WEIGHT, MAX_POSITION_VARIANCE = 1.5, 0.4
CLASS_CHANGE_COST = 3.0
COMMON_ERROR_GAIN = 0.6
MIN_STABLE_FRAMES = 3  # before a miss or a change of class counts as flicker


class Tracker:
    """One camera's tracks. An id is never reused, even after a reset."""

    def __init__(self) -> None:
        self._tracks: list[Track] = []
        self._motion = CameraMotionEstimator()
        self._stamp, self._frame_size, self._next_id = 0.0, (0, 0), 1
        # Of the stable tracks that the last frame missed, or detected as another class.
        self.flickering_class_ids: list[int] = []

    def reset(self) -> None:
        self._tracks = []
        self._motion.reset()

    def update(
        self, detections: Detections, threshold: float, stamp: float, image: Image
    ) -> Detections:
        """Return the detections with their tracks' ids and most likely classes.

        One below `threshold` gets the id 0, unless it matches a track.
        """
        seconds = self._predict_tracks(stamp, image)
        corners = detections.boxes.T.astype(float)
        sides = np.maximum(corners[2:] - corners[:2], 1)
        measurements = np.concatenate([(corners[:2] + corners[2:]) / 2, np.log(sides)])
        is_confident = (detections.scores >= threshold).tolist()
        matches = self._match_tracks(measurements, detections.class_ids, is_confident)
        rows: list[Measurement] = measurements.T.tolist()
        self._remove_common_error(matches, rows, seconds)
        labels = list(zip(detections.class_ids.tolist(), detections.names.tolist(), strict=True))
        track_ids, stable_ids = [0] * len(rows), set()
        for row, score in enumerate(detections.scores.tolist()):
            if track := matches.get(row):
                if is_confident[row] and labels[row] == track.label:
                    stable_ids.add(track.id)
                track.correct_state(rows[row])
                track.add_class_score(labels[row], score)
            elif is_confident[row]:
                self._tracks.append(track := Track(self._next_id, rows[row], labels[row], score))
                self._next_id += 1
            if track:
                track_ids[row], labels[row] = track.id, track.label
        self._update_stability(stable_ids)
        return Detections(
            detections.boxes,
            detections.scores,
            np.array([class_id for class_id, _ in labels], np.int64),
            np.array([name for _, name in labels], str),
            np.array(track_ids, np.int64),
        )

    def _predict_tracks(self, stamp: float, image: Image) -> float:
        """Advance the tracks to the new frame, and return the time step."""
        frame_size = image.shape[1], image.shape[0]
        # Time jumps back when a bag loops, or a simulation restarts.
        if stamp < self._stamp or frame_size != self._frame_size:
            self.reset()
        seconds = stamp - self._stamp or DEFAULT_FRAME_SECONDS
        self._stamp, self._frame_size = stamp, frame_size
        self._tracks = [track for track in self._tracks if not track.has_ended(seconds, frame_size)]
        motion = self._motion.estimate_motion(image)
        homography = None if motion is None else motion.tolist()
        for track in self._tracks:
            track.predict_state(seconds)
            if homography:
                track.apply_camera_motion(homography)
        return seconds

    def _match_tracks(
        self, measurements: Array, class_ids: Array, is_confident: list[bool]
    ) -> dict[int, Track]:
        """Return the matched track, by detection."""
        tracks = self._tracks
        if not tracks:
            return {}
        costs = _compute_costs(measurements, class_ids, tracks)
        is_allowed = costs < HIGH_CONFIDENCE_MAX_COST
        rows, columns = is_allowed.nonzero()
        pairs = list(zip(rows.tolist(), columns.tolist(), costs[is_allowed].tolist(), strict=True))
        matches: dict[int, int] = {}
        for is_first_pass, max_cost in (
            (True, HIGH_CONFIDENCE_MAX_COST),
            (False, LOW_CONFIDENCE_MAX_COST),
        ):
            candidates: defaultdict[int, dict[int, float]] = defaultdict(dict)
            matched_columns = set(matches.values())
            for row, column, cost in pairs:
                if (
                    is_confident[row] == is_first_pass
                    and cost < max_cost
                    and column not in matched_columns
                    and (is_first_pass or tracks[column].match_count > 1)
                ):
                    candidates[row][column] = cost
            matches |= assign_columns(candidates, max_cost)
        return {row: tracks[column] for row, column in matches.items()}

    def _remove_common_error(
        self, matches: dict[int, Track], measurements: list[Measurement], seconds: float
    ) -> None:
        """An error that most visible tracks share is camera motion, which moves lost ones too."""
        errors = [
            (measurements[row][0] - track.x, measurements[row][1] - track.y)
            for row, track in matches.items()
            if track.match_count > 1 and track.age == seconds
        ]
        if len(errors) >= 2:
            x, y = (COMMON_ERROR_GAIN * median([0.0, *axis]) for axis in zip(*errors, strict=True))
            for track in self._tracks:
                track.x += x
                track.y += y

    def _update_stability(self, stable_ids: set[int]) -> None:
        self.flickering_class_ids = []
        for track in self._tracks:
            if track.id in stable_ids:
                track.stable_frames += 1
            elif track.age or track.match_count > 1:
                if track.stable_frames >= MIN_STABLE_FRAMES and not track.is_leaving(
                    self._frame_size
                ):
                    self.flickering_class_ids.append(track.label[0])
                track.stable_frames = 0


def _compute_costs(measurements: Array, class_ids: Array, tracks: list[Track]) -> Array:
    """Return the (detection, track) costs, for (4, n) measurements."""
    rows = []
    for track in tracks:
        variance = min(track.position_variance + MEASUREMENT_VARIANCE, MAX_POSITION_VARIANCE)
        rows.append(
            (
                *(track.x, track.y, track.log_width, track.log_height, track.label[0]),
                TAIL_WEIGHT * variance * math.exp(track.log_width + track.log_height),
                UNCERTAINTY_WEIGHT * math.log(variance / MEASUREMENT_VARIANCE),
            )
        )
    states = np.array(rows).T
    x, y, width, height = np.square(measurements[:, :, None] - states[:4, None])
    track_class_ids, position_scales, uncertainty_costs = states[4:]
    position_terms = 1 + (x + y) / position_scales
    size_terms = 1 + (width / LOG_WIDTH_VARIANCE + height / LOG_HEIGHT_VARIANCE) / TAIL_WEIGHT
    costs = TAIL_WEIGHT * np.log(position_terms * size_terms) + uncertainty_costs
    return np.asarray(costs + CLASS_CHANGE_COST * (class_ids[:, None] != track_class_ids))
