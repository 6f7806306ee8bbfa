"""Bags and video, as sources."""

import os
import sqlite3
import tracemalloc
from contextlib import closing

import cv2
import numpy as np
import pytest
import yaml
from mcap.reader import make_reader
from mcap.writer import Writer
from rosbags import rosbag1
from support import load_image, write_bag, write_video

from kd_vision.data.frame_selection import select_frames
from kd_vision.data.sources import read_frames, read_parts
from kd_vision.utils.errors import UserError

FRAMES = [cv2.resize(load_image(name), (160, 120)) for name in ("astronaut", "chelsea", "coffee")]
DEPTHS = [np.ones((120, 160), np.uint16)] * 3


@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        *[("sqlite3", mode) for mode in (None, "FILE", "MESSAGE")],
        *[("mcap", mode) for mode in (None, "FILE", "STORAGE")],
        *[("ros1", mode) for mode in (None, "BZ2", "LZ4")],
    ],
)
def test_every_bag_format_yields_its_camera_frames_in_bgr(storage, compression, tmp_path):
    topics = {"/a/image_raw": FRAMES, "/b/image_raw/compressed": FRAMES}
    name = "drive.bag" if storage == "ros1" else "drive"
    frames = list(read_frames([write_bag(tmp_path / name, topics, storage, compression)]))
    assert [(f.topic, f.number) for f in frames] == [(t, n) for t in topics for n in range(3)]
    np.testing.assert_equal([frame.image for frame in frames[:3]], FRAMES)
    assert cv2.absdiff(frames[5].image, FRAMES[2]).mean() < 6


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
def test_a_split_bag_is_read_whole_and_one_of_its_files_alone(storage, tmp_path):
    first, second = (
        write_bag(tmp_path / name, {"/image": frames}, storage)
        for name, frames in (("one", FRAMES[:2]), ("two", FRAMES[2:]))
    )
    (part,) = second.glob("two.*")
    part = part.rename(first / part.name)
    metadata = yaml.safe_load((first / "metadata.yaml").read_text())
    information = metadata["rosbag2_bagfile_information"]
    information["relative_file_paths"].append(part.name)
    information["message_count"] = information["topics_with_message_count"][0]["message_count"] = 3
    (first / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert len(list(read_frames([first]))) == 3
    np.testing.assert_equal([frame.image for frame in read_frames([part])], FRAMES[2:])


def test_bag_reader_skips_depth_and_duplicate_topics_unless_selected(tmp_path):
    names = "/front/image", "/front/image/compressed", "/front/detections_image", "/rear/image"
    bag = write_bag(tmp_path / "drive", dict.fromkeys(names, FRAMES) | {"/front/depth": DEPTHS})
    assert [part.topic for part in read_parts([bag])] == ["/front/image", "/rear/image"]
    assert [part.topic for part in read_parts([bag], topics=["rear/image"])] == ["/rear/image"]
    with pytest.raises(UserError, match=r"none of /side.*/rear/image"):
        read_parts([bag], topics=["/side"])


def write_mcap(path, channels, profile="ros2", encoding="cdr"):
    """`channels` maps a topic to its type, its definition and its serialized messages."""
    with path.open("wb") as file:
        (writer := Writer(file)).start(profile)
        for topic, (name, definition, messages) in channels.items():
            schema = writer.register_schema(name, f"{profile}msg", definition) if name else 0
            channel = writer.register_channel(topic, encoding, schema)
            for number, message in enumerate(messages):
                writer.add_message(channel, number, message, number)
        writer.finish()
    return path


def serialize_frames(directory, frames, topic="/image"):
    (file,) = write_bag(directory, {topic: frames}, "mcap").glob("*.mcap")
    with file.open("rb") as stream:
        return [message.data for _, _, message in make_reader(stream).iter_messages()]


def assert_yields_frames(source):
    np.testing.assert_equal([frame.image for frame in read_frames([source])], FRAMES)


def test_bag_reader_ignores_the_definitions_and_messages_of_other_topics(tmp_path, source_log):
    raw = serialize_frames(tmp_path / "raw", FRAMES)
    jpeg = serialize_frames(tmp_path / "jpeg", FRAMES, "/compressed")
    undecodable = [message.replace(b"\xff\xd8", b"??") for message in jpeg * 2]
    compressed_type = "sensor_msgs/msg/CompressedImage"
    channels = {
        "/image": ("sensor_msgs/msg/Image", b"", raw),
        "/image/compressed": (compressed_type, b"", jpeg),
        "/image/zstd": (compressed_type, b"", undecodable),
        "/image/theora": ("theora_image_transport/msg/Packet", b"not a definition", [b"?"]),
        "/add/_service_event": ("example/srv/Add_Event", b"int64 a\n---\nint64 b", [b"?"]),
        "/schemaless": ("", b"", [b"?"]),
    }
    assert_yields_frames(write_mcap(tmp_path / "all.mcap", channels))
    assert "1 undecodable image topics skipped (/image/zstd" in source_log.text


@pytest.mark.parametrize("trailer", [b"", b"\0" * 4])
def test_ros1_messages_are_read_from_mcap_and_with_realsense_trailers(trailer, tmp_path):
    topics = {"/Color_0/image/data": FRAMES, "/Depth_0/image/data": DEPTHS}
    channels = {topic: ("sensor_msgs/Image", b"", []) for topic in topics}
    with rosbag1.Reader(write_bag(tmp_path / "a.bag", topics, "ros1")) as reader:
        for connection, _, content in reader.messages():
            channels[connection.topic][2].append(bytes(content) + trailer)
    assert_yields_frames(write_mcap(tmp_path / "a.mcap", channels, "ros1", "ros1"))


@pytest.mark.parametrize("name", ["run#1", "a%20b", "what?"])
def test_reindexed_sqlite_bag_is_read_from_any_directory(name, tmp_path):
    bag = write_bag(tmp_path / "drive", {"/image": FRAMES})
    with closing(sqlite3.connect(bag / "drive.db3")) as database, database:
        database.execute("UPDATE message_definitions SET encoded_message_definition = '?'")
    metadata = bag / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace("identifier: sqlite3", "identifier: ''"))
    assert_yields_frames(bag.rename(tmp_path / name))


def test_damaged_video_yields_its_decodable_frames_and_counts_them(tmp_path, source_log):
    path = write_video(
        tmp_path / "a.mp4",
        (cv2.blur(frame, (25, 25)) for frame in generate_moving_frames(60)),
        "mp4v",
    )
    content = path.read_bytes()
    middle = len(content) // 4
    path.write_bytes(content[:middle] + bytes(4096) + content[middle + 4096 :])
    numbers = [frame.number for frame in read_frames([path])]
    assert 45 < len(numbers) < 60
    assert numbers[-1] == 59
    assert f"decoded {len(numbers)} of 60 frames" in source_log.text


def test_truncated_video_reports_its_missing_frames(tmp_path, source_log):
    path = write_video(tmp_path / "a.avi", generate_moving_frames(60))
    os.truncate(path, path.stat().st_size // 2)
    frame_count = len(list(read_frames([path])))
    assert 25 < frame_count < 35
    assert f"decoded {frame_count} of 60 frames" in source_log.text


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.avi"), "take%d.avi"])
def test_video_is_read_whatever_its_name(name, tmp_path):
    path = write_video(tmp_path / "a.avi", FRAMES).rename(tmp_path / name)
    assert len(list(read_frames([path]))) == 3


def test_truncated_bag_error_suggests_a_recovery_command(tmp_path):
    (file,) = write_bag(tmp_path / "drive", {"/image": FRAMES}, "mcap").glob("*.mcap")
    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(UserError, match="mcap recover"):
        list(read_frames([tmp_path / "drive"]))


def test_frame_selection_drops_static_frames_and_keeps_a_small_change(tmp_path):
    random = np.random.default_rng(0)
    still = [cv2.add(FRAMES[0], random.integers(0, 8, (120, 160, 3), np.uint8)) for _ in range(20)]
    still[12][100:106, 20:26] = 0, 255, 0
    (recording,) = read_parts([write_bag(tmp_path / "drive", {"/image": still})])
    selection = select_frames(recording, 100, tmp_path / "frames")
    assert [sample.path.stem[-2:] for sample in selection.samples] == ["00", "12"]
    assert selection.duplicate_count == 18


def generate_moving_frames(count):
    return (np.roll(FRAMES[0], (n // 5, 3 * n), (0, 1)) for n in range(count))


@pytest.mark.parametrize("source_type", ["bag", "avi"])
def test_frame_selection_spans_a_recording_in_constant_memory(source_type, tmp_path):
    peaks = []
    for count in (60, 600):
        path = tmp_path / f"{count}.{source_type}"
        if source_type == "bag":
            write_bag(path, {"/image": generate_moving_frames(count)}, "ros1")
        else:
            write_video(path, generate_moving_frames(count))
        tracemalloc.start()
        selection = select_frames(read_parts([path])[0], 20, tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(selection.samples) == len(list((tmp_path / str(count)).iterdir())) == 20
        assert int(selection.samples[-1].path.stem[-6:]) > 0.9 * count
    assert peaks[1] < 2 * peaks[0]
