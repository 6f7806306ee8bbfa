from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import load_image, write_file

from kd_vision import Detector
from kd_vision.data.image_file import read_image
from kd_vision.runtime.bit_depth import convert_to_8_bit
from kd_vision.runtime.compressed_image import decode_compressed
from kd_vision.runtime.raw_image import decode_raw

GRAY = cv2.cvtColor(load_image("astronaut"), cv2.COLOR_BGR2GRAY).astype(np.uint16)[..., None]


@pytest.mark.parametrize(("gain", "offset"), [(4, 0), (16, 0), (64, 0), (256, 0), (5, 29_315)])
def test_low_range_frame_gives_the_same_object_from_a_topic_and_a_file(gain, offset, tmp_path):
    pixels = GRAY * gain + offset
    path = write_file(tmp_path / "a.png", pixels)
    raw = SimpleNamespace(
        encoding="mono16", width=512, height=512, step=1024, is_bigendian=0, data=pixels.tobytes()
    )
    image = decode_raw(raw)
    np.testing.assert_array_equal(read_image(path), image)
    compressed = SimpleNamespace(format="mono16; png compressed", data=path.read_bytes())
    np.testing.assert_array_equal(decode_compressed(compressed), image)
    assert image.std() > 0.7 * GRAY.std()
    assert Detector()(image).names[0] == "person"


def test_highlight_or_small_exposure_change_does_not_cause_flicker():
    for gain in np.geomspace(1, 240, 40):
        frame = (GRAY * gain).astype(np.uint16)
        brighter = (frame * 1.01).astype(np.uint16)
        brighter[:8, :8] = 65535
        assert abs(convert_to_8_bit(frame).mean() - convert_to_8_bit(brighter).mean()) < 4


@pytest.mark.parametrize("deviation", [3, 40, 300])
def test_noise_of_a_dark_frame_is_not_amplified(deviation):
    noise = np.random.default_rng(0).normal(5 * deviation, deviation, (480, 640, 1))
    assert convert_to_8_bit(noise.clip(0).astype(np.uint16)).std() < 4


def test_bayer_frame_that_the_publisher_converted_to_gray_stays_gray():
    content = cv2.imencode(".jpg", GRAY.astype(np.uint8))[1].tobytes()
    message = SimpleNamespace(format="bayer_rggb8; jpeg compressed mono8", data=content)
    assert not np.ptp(decode_compressed(message), axis=2).any()
