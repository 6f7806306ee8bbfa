import struct
import subprocess
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEBIAN_CV_BRIDGE, load_image

from kd_vision.runtime.compressed_image import decode_compressed
from kd_vision.runtime.raw_image import ENCODINGS, decode_raw
from kd_vision.utils.errors import UserError

HEIGHT, WIDTH = 6, 8
ENCODING_ALIASES = {
    "8UC1": "mono8",
    "16UC1": "mono16",
    "8UC3": "bgr8",
    "8UC4": "bgra8",
    "yuv422": "uyvy",
    "yuv422_yuy2": "yuyv",
}
LEVELS = {"b": 30, "g": 100, "r": 200, "a": 255, "y": 120, "u": 82, "v": 177}  # one colour, BT.601


def create_channel_layout(name):
    """A frame of that colour, laid out from the encoding's name alone."""
    name = ENCODING_ALIASES.get(name, name)
    letters = name.removeprefix("bayer_").rstrip("0123456789")
    if name.startswith("bayer"):
        return [letters[:2] * (WIDTH // 2), letters[2:] * (WIDTH // 2)] * (HEIGHT // 2)
    if name == "nv24":
        return ["y" * WIDTH] * HEIGHT + ["uv" * (WIDTH // 2)] * (2 * HEIGHT)
    if letters == "nv":
        return ["y" * WIDTH] * HEIGHT + [("uv" if name == "nv12" else "vu") * (WIDTH // 2)] * (
            HEIGHT // 2
        )
    if letters == "mono":
        return ["g" * WIDTH] * HEIGHT
    return [letters * (WIDTH // 2 if "y" in letters else WIDTH)] * HEIGHT


def create_message(name, padding=0, big_endian=False):
    values = np.array([[LEVELS[letter] for letter in row] for row in create_channel_layout(name)])
    if "16" in name:
        stored = (values * 256 + 7).astype(">u2" if big_endian else "<u2").view(np.uint8)
    else:
        stored = values.astype(np.uint8)
    padding *= name != "nv24"  # its chroma rows span two steps
    stored = np.pad(stored, ((0, 0), (0, padding)), constant_values=255)
    return SimpleNamespace(
        encoding=name,
        width=WIDTH,
        height=HEIGHT,
        step=stored.shape[1],
        is_bigendian=big_endian,
        data=stored.tobytes(),
    )


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_color_with_padded_rows_and_either_byte_order(name):
    expected = [100] * 3 if name in ("mono8", "mono16", "8UC1", "16UC1") else [30, 100, 200]
    for frame in (create_message(name), create_message(name, padding=3, big_endian=True)):
        np.testing.assert_allclose(decode_raw(frame), np.tile(expected, (HEIGHT, WIDTH, 1)), atol=2)


@pytest.mark.parametrize(
    ("field", "change", "expected"),
    [
        ("step", 0, None),
        ("step", -1, "needs a step of at least"),
        ("height", 2, "bytes, not"),
        ("height", 2**31, "from 1 to 64,000,000 pixels"),
        ("width", -WIDTH, "from 1 to 64,000,000 pixels"),
        ("data", b"0", "bytes, not"),
        ("encoding", "x", "is not one of"),
    ],
)
@given(name=st.sampled_from(list(ENCODINGS)))
def test_decode_raw_accepts_valid_headers_and_names_each_invalid_field(
    name, field, change, expected
):
    frame = create_message(name)
    setattr(frame, field, getattr(frame, field) + change)
    if expected is None:
        assert decode_raw(frame).shape == (HEIGHT, WIDTH, 3)
        return
    with pytest.raises(UserError, match=expected) as error:
        decode_raw(frame)
    assert name in str(error.value)


BRIDGE_SCRIPT = """
import sys, numpy, cv_bridge
bridge, stored = cv_bridge.CvBridge(), numpy.load(sys.argv[1])
messages = {name: bridge.cv2_to_imgmsg(stored[name], name) for name in stored}
numpy.savez(sys.argv[1], **{name: bridge.imgmsg_to_cv2(m, "bgr8") for name, m in messages.items()})
"""


@pytest.mark.skipif(not DEBIAN_CV_BRIDGE.is_dir(), reason="needs Debian's python3-cv-bridge")
def test_colors_are_those_of_the_real_cv_bridge(tmp_path):
    random, stored = np.random.default_rng(0), {}
    for name, (channels, depth, *_) in ENCODINGS.items():
        if name[0] in "brm" or name == "yuv422":  # it knows no others
            levels = random.integers(0, 256, (HEIGHT, WIDTH, channels))
            stored[name] = (levels * 257 ** (depth - 1)).astype(f"u{depth}").squeeze()
    np.savez(path := tmp_path / "frames.npz", **stored)
    subprocess.run(["/usr/bin/python3", "-I", "-c", BRIDGE_SCRIPT, path], check=True)
    for name, expected in np.load(path).items():
        frame = create_message(name)
        frame.data = stored[name].tobytes()
        np.testing.assert_allclose(decode_raw(frame), expected, atol=1, err_msg=name)


def create_compressed_message(suffix, pixels, format_name=""):
    return SimpleNamespace(format=format_name, data=cv2.imencode(suffix, pixels)[1].tobytes())


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_compressed_frame_gives_the_color_that_its_format_names(suffix):
    flat = np.full((16, 16, 3), (30, 100, 200), np.uint8)
    mosaic = np.tile(np.uint8([[200, 100], [100, 30]]), (8, 8))
    for pixels, format_name, expected in (
        (flat, "jpeg", flat),
        (flat, "rgb8; jpeg compressed bgr8", flat),
        (flat[..., ::-1], "rgb8; jpeg compressed rgb8", flat),
        (flat[..., 1], "mono8; jpeg compressed ", np.full_like(flat, 100)),
        (mosaic, "bayer_rggb8; jpeg compressed ", flat),
    ):
        decoded = decode_compressed(create_compressed_message(suffix, pixels, format_name))
        np.testing.assert_allclose(decoded, expected, atol=5, err_msg=format_name)


@given(st.sampled_from([".jpg", ".png"]), st.floats(0, 0.99))
def test_truncated_compressed_frame_is_rejected(suffix, fraction):
    frame = create_compressed_message(suffix, load_image("coffee")[:64, :64])
    frame.data = frame.data[: int(fraction * len(frame.data))]
    with pytest.raises(UserError, match="frame"):
        decode_compressed(frame)


def test_frame_over_64_megapixels_is_rejected_from_its_header():
    png, jpeg = (
        create_compressed_message(suffix, load_image("coffee")) for suffix in (".png", ".jpg")
    )
    png.data = png.data[:16] + struct.pack(">II", 9000, 8000) + png.data[24:]
    offset = jpeg.data.index(b"\xff\xc0") + 5
    jpeg.data = jpeg.data[:offset] + struct.pack(">HH", 8000, 9000) + jpeg.data[offset + 4 :]
    for frame in (png, jpeg):
        with pytest.raises(UserError, match=r"9000x8000 .* 64,000,000 pixels"):
            decode_compressed(frame)
