"""One tracked object: a Kalman filter on its center, and averages of its size and class.

Variances are in units of the object's size, the root of its area, and velocities are per second.
The constants here and in `tracking.py` were tuned on the seven MOT15 training sequences that
`benchmarks/tracking.py` does not score.
"""

import math
from collections.abc import Sequence

MEASUREMENT_VARIANCE, INITIAL_VELOCITY_VARIANCE, ACCELERATION_VARIANCE = 0.07**2, 2.4**2, 0.25**2
# A box of an unexpected size is usually partly occluded, which also displaces its center.
SIZE_ERROR_VARIANCE = 0.17
CAMERA_MOTION_ERROR = 0.15  # as a fraction of the displacement
SIZE_TIME_CONSTANT_SECONDS = 0.25
CLASS_SCORE_DECAY = 0.9  # per matched frame
MAX_AGE_SECONDS, UNCONFIRMED_MAX_AGE_SECONDS = 1.5, 0.35
MAX_FRAME_SECONDS = 6.0  # for a track that matched in the last frame, so that slow cameras work
EXIT_MARGIN, MIN_EXIT_SPEED = 0.3, 0.3  # in box sides, and box sides per second

Measurement = Sequence[float]  # center x, center y, log width, log height
Label = tuple[int, str]  # class id and name


class Track:
    def __init__(self, track_id: int, measurement: Measurement, label: Label, score: float) -> None:
        self.id, self.label, self._class_scores = track_id, label, {label: score}
        self.x, self.y, self.log_width, self.log_height = measurement
        self._velocity_x = self._velocity_y = self._covariance = 0.0
        self.position_variance = MEASUREMENT_VARIANCE
        self._velocity_variance = INITIAL_VELOCITY_VARIANCE
        self.age = 0.0  # seconds since the last match
        self.match_count = 1
        self.stable_frames = 1  # consecutive high-confidence matches of its own class

    def has_ended(self, seconds: float, frame_size: tuple[int, int]) -> bool:
        """Whether the track ends before a frame that is `seconds` after the last one."""
        if not self.age:
            return seconds > MAX_FRAME_SECONDS
        max_age = MAX_AGE_SECONDS if self.match_count > 1 else UNCONFIRMED_MAX_AGE_SECONDS
        return self.age + seconds > max_age or self.is_leaving(frame_size)

    def is_leaving(self, frame_size: tuple[int, int]) -> bool:
        """Whether it moves out of the frame, where its id would pass to the next object to enter.

        An object that only the camera's motion took out of view is not leaving.
        """
        axes = (
            (self.x, self._velocity_x, math.exp(self.log_width), frame_size[0]),
            (self.y, self._velocity_y, math.exp(self.log_height), frame_size[1]),
        )
        return any(
            abs(velocity) > MIN_EXIT_SPEED * side
            and (limit - position if velocity > 0 else position) < EXIT_MARGIN * side
            for position, velocity, side, limit in axes
        )

    def apply_camera_motion(self, homography: Sequence[Sequence[float]]) -> None:
        (h11, h12, h13), (h21, h22, h23), (h31, h32, h33) = homography
        divisor = max(h31 * self.x + h32 * self.y + h33, 0.1)  # only far outside the frame
        x = (h11 * self.x + h12 * self.y + h13) / divisor
        y = (h21 * self.x + h22 * self.y + h23) / divisor
        dx_dx, dx_dy = (h11 - x * h31) / divisor, (h12 - x * h32) / divisor
        dy_dx, dy_dy = (h21 - y * h31) / divisor, (h22 - y * h32) / divisor
        self._velocity_x, self._velocity_y = (
            dx_dx * self._velocity_x + dx_dy * self._velocity_y,
            dy_dx * self._velocity_x + dy_dy * self._velocity_y,
        )
        self.log_width += math.log(min(max(math.hypot(dx_dx, dy_dx), 0.5), 2))
        self.log_height += math.log(min(max(math.hypot(dx_dy, dy_dy), 0.5), 2))
        error = CAMERA_MOTION_ERROR * math.hypot(x - self.x, y - self.y)
        self.position_variance += error * error / math.exp(self.log_width + self.log_height)
        self.x, self.y = x, y

    def predict_state(self, seconds: float) -> None:
        self.age += seconds
        self.x += seconds * self._velocity_x
        self.y += seconds * self._velocity_y
        noise = ACCELERATION_VARIANCE * seconds
        self.position_variance += seconds * (
            2 * self._covariance + seconds * (self._velocity_variance + noise / 3)
        )
        self._covariance += seconds * (self._velocity_variance + noise / 2)
        self._velocity_variance += noise

    def correct_state(self, measurement: Measurement) -> None:
        x, y, log_width, log_height = measurement
        x_error, y_error = x - self.x, y - self.y
        width_error, height_error = log_width - self.log_width, log_height - self.log_height
        variance = self.position_variance + MEASUREMENT_VARIANCE
        variance += SIZE_ERROR_VARIANCE * (width_error**2 + height_error**2)
        position_gain, velocity_gain = (
            self.position_variance / variance,
            self._covariance / variance,
        )
        self.match_count += 1
        size_gain = max(1 / self.match_count, -math.expm1(-self.age / SIZE_TIME_CONSTANT_SECONDS))
        self.x += position_gain * x_error
        self.y += position_gain * y_error
        self._velocity_x += velocity_gain * x_error
        self._velocity_y += velocity_gain * y_error
        self.log_width += size_gain * width_error
        self.log_height += size_gain * height_error
        self._velocity_variance -= velocity_gain * self._covariance
        self._covariance *= 1 - position_gain
        self.position_variance *= 1 - position_gain
        self.age = 0.0

    def add_class_score(self, label: Label, score: float) -> None:
        """`self.label` becomes the class with the highest decayed sum of scores."""
        scores = self._class_scores
        for other in scores:
            scores[other] *= CLASS_SCORE_DECAY
        scores[label] = scores.get(label, 0) + score
        if scores[label] > scores[self.label]:
            self.label = label
