"""Image files, and directories of unlabelled sources."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from support import load_image, run_expecting_error, write_bag, write_file, write_video

from kd_vision.data.image_file import read_image, write_image
from kd_vision.data.sources import read_frames
from kd_vision.utils.errors import UserError

PIXELS = np.full((120, 160, 3), 90, np.uint8)


def list_source_names(directory):
    return [frame.source.name for frame in read_frames([directory])]


def test_directory_is_searched_at_any_depth_without_hidden_files(tmp_path):
    for name in ("b.PNG", "deep/a.jpg", ".thumbnails/c.jpg"):
        write_file(tmp_path / name, PIXELS)
    write_file(tmp_path / "._b.PNG", "macOS's metadata")
    assert list_source_names(tmp_path) == ["b.PNG", "a.jpg"]


def test_directory_yields_everything_readable_and_counts_the_rest(tmp_path, source_log):
    root = tmp_path / "sources"
    write_file(root / "thumbnail.jpg", PIXELS).rename(root / "thumbnail.jfif")
    write_video(root / "video.avi", [PIXELS])
    write_bag(root / "drive", {"/image": [PIXELS]})
    (root / "link").symlink_to(write_file(tmp_path / "other/linked.png", PIXELS).parent)
    (root / "loop").symlink_to(root)
    write_image(root / "annotated.jpg", PIXELS)
    for name in ("phone.heic", "corrupt.jpg", "corrupt.mp4"):
        write_file(root / name, "text")
    assert list_source_names(root) == ["linked.png", "thumbnail.jfif", "drive", "video.avi"]
    for expected in (
        "1 unsupported files skipped (phone.heic)",
        "1 earlier outputs of kd_vision skipped",
        "1 unreadable recordings skipped",
        "1 unreadable images skipped",
    ):
        assert expected in source_log.text


def test_gray_alpha_and_16_bit_images_read_as_plain_ones(tmp_path):
    forms = PIXELS[..., 0], cv2.cvtColor(PIXELS, cv2.COLOR_BGR2BGRA), PIXELS.astype(np.uint16) * 257
    for pixels in forms:
        image = read_image(write_file(tmp_path / "a.png", pixels))
        np.testing.assert_allclose(image, PIXELS, atol=1)


def test_jpeg_without_its_end_marker_is_decoded(tmp_path):
    path = write_file(tmp_path / "a.jpg", load_image("coffee"))
    expected = read_image(path)
    path.write_bytes(path.read_bytes()[:-2])
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize(("suffix", "fraction"), [(".jpg", 0), (".png", 0), (".png", 0.5)])
def test_undecodable_image_is_rejected(suffix, fraction, tmp_path):
    path = write_file(tmp_path / f"cut{suffix}", load_image("coffee"))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"cut{suffix} is not a readable image"):
        read_image(path)


def test_image_above_the_pixel_limit_is_rejected_by_its_header(tmp_path):
    content = bytearray(write_file(path := tmp_path / "a.png", PIXELS).read_bytes())
    struct.pack_into(">II", content, 16, 20_000, 20_000)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    path.write_bytes(content)
    assert "64,000,000 pixels" in run_expecting_error("detect", path)
