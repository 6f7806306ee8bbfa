from types import SimpleNamespace

import pytest

from kd_vision.runtime.downscaling import describe_downscaling
from kd_vision.runtime.preprocessing import check_size


def create_detector(size, origin):
    adapter = SimpleNamespace(check_size=check_size)
    model = SimpleNamespace(info=SimpleNamespace(origin=origin), adapter=adapter)
    return SimpleNamespace(size=size, model=model)


@pytest.mark.parametrize(
    ("origin", "width", "expected_size"),
    [
        ({}, 1920, None),
        ({}, 3840, 960),
        ({"object_size": 100, "frame_scale": 0.11}, 3840, None),  # trained on such frames
        ({"object_size": 6, "frame_scale": 0.65}, 640, None),  # trained on such small objects
        ({"object_size": 12, "frame_scale": 1.0}, 1280, 1280),
    ],
)
def test_warning_names_a_size_at_which_it_stops(origin, width, expected_size):
    text = describe_downscaling(create_detector(416, origin), (width, 480))
    if expected_size:
        assert text.endswith(f"use size {expected_size}.")
        text = describe_downscaling(create_detector(expected_size, origin), (width, 480))
    assert text is None
