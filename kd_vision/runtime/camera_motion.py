"""Estimates the camera's motion between consecutive frames, from thumbnails."""

import cv2
import numpy as np

from kd_vision.utils.array_types import Array, Image

THUMBNAIL_SIZE, CORRELATION_SIZE = (80, 60), (40, 30)
CORRELATION_WINDOW = cv2.createHanningWindow(CORRELATION_SIZE, cv2.CV_32F)
MIN_CORRELATION = 0.3
# The scene is static if this fraction of the thumbnail changes by no more than sensor noise.
STATIC_FRACTION, NOISE_LEVELS = 0.9, 2
FLOW_POINTS = np.array(
    [(x, y) for x in np.linspace(6, 73, 8) for y in np.linspace(6, 53, 5)], np.float32
)
FLOW_WINDOW = (8, 8)
FLOW_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.05)
MIN_INLIERS, INLIER_PIXELS, RANSAC_ITERATIONS = 12, 0.7, 60
MAX_PERSPECTIVE = 0.4  # the relative change in scale across the frame


class CameraMotionEstimator:
    """Phase correlation finds the shift. Optical flow refines it to a homography, which also
    covers a roll, as when a downward camera yaws, and a wide lens's faster edges."""

    def __init__(self) -> None:
        self._previous: tuple[Array, Array] | None = None

    def reset(self) -> None:
        self._previous = None

    def estimate_motion(self, image: Image) -> Array | None:
        """Return the homography from the previous frame's pixels to those of `image`.

        None means no motion, or none that can be measured.
        """
        previous, self._previous = self._previous, _create_thumbnails(image)
        if previous is None:
            return None
        (before, coarse_before), (after, coarse_after) = previous, self._previous
        changed_count = np.count_nonzero(cv2.absdiff(before, after) > NOISE_LEVELS)
        if changed_count <= (1 - STATIC_FRACTION) * after.size:
            return None
        coarse_shift, correlation = cv2.phaseCorrelate(coarse_before, coarse_after)
        shift = np.array(coarse_shift, np.float32) * (THUMBNAIL_SIZE[0] / CORRELATION_SIZE[0])
        homography = _fit_homography(before, after, shift)
        if homography is None:
            if correlation < MIN_CORRELATION:
                return None
            homography = np.array([[1, 0, shift[0]], [0, 1, shift[1]], [0, 0, 1]])
        scales = np.array([len(image[0]) / THUMBNAIL_SIZE[0], len(image) / THUMBNAIL_SIZE[1], 1])
        return np.asarray(homography * scales[:, None] / scales)


def _create_thumbnails(image: Image) -> tuple[Array, Array]:
    """Return the gray thumbnail, and a coarser one that is prepared for phase correlation."""
    width, height = THUMBNAIL_SIZE
    # Averaging the whole frame would take longer than all the other steps.
    gray = cv2.cvtColor(cv2.resize(image, (2 * width, 2 * height)), cv2.COLOR_BGR2GRAY)
    thumbnail = cv2.resize(gray, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    coarse = cv2.resize(thumbnail, CORRELATION_SIZE, interpolation=cv2.INTER_AREA)
    return thumbnail, (coarse - np.float32(cv2.mean(coarse)[0])) * CORRELATION_WINDOW


def _fit_homography(before: Array, after: Array, shift: Array) -> Array | None:
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        before,
        after,
        FLOW_POINTS,
        FLOW_POINTS + shift,
        winSize=FLOW_WINDOW,
        maxLevel=1,
        criteria=FLOW_CRITERIA,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_tracked = status.ravel() > 0
    if np.count_nonzero(is_tracked) < MIN_INLIERS:
        return None
    homography, inliers = cv2.findHomography(
        FLOW_POINTS[is_tracked],
        moved[is_tracked],
        cv2.RHO,
        INLIER_PIXELS,
        maxIters=RANSAC_ITERATIONS,
    )
    if homography is None or np.count_nonzero(inliers) < MIN_INLIERS:
        return None
    is_plausible = np.abs(homography[2, :2]) @ THUMBNAIL_SIZE < MAX_PERSPECTIVE
    return homography if is_plausible else None
