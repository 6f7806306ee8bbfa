"""Reads the cameras of ROS 1 and ROS 2 bags, with the node's decoders."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.formats.bag_storage import (
    STORAGE_TYPES,
    Channel,
    Storage,
    decompress_message,
    open_storage,
)
from kd_vision.data.sample import FrameDecoder, Recording
from kd_vision.data.yaml_file import read_mapping
from kd_vision.runtime.compressed_image import decode_frame
from kd_vision.utils.array_types import Image
from kd_vision.utils.errors import UserError, get_first_line

METADATA_FILE = "metadata.yaml"
RAW_TYPE, COMPRESSED_TYPE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
TRANSPORT_SUFFIXES = ("/compressed", "/compressedDepth", "/zstd")  # image_transport's plugins
PROBED_MESSAGES = 10  # a camera's first frames may be corrupt
REALSENSE_TRAILER_BYTES = 4
RECOVERY_COMMANDS = {".mcap": "mcap recover", ".bag": "rosbag reindex"}


def is_bag(path: Path) -> bool:
    """Whether `path` is a ROS 2 bag directory or a bag file."""
    if path.is_dir():
        files = (entry for entry in path.iterdir() if not entry.is_dir())
        return (path / METADATA_FILE).is_file() and any(map(is_bag, files))
    return PurePath(path.name.lower().removesuffix(".zstd")).suffix in STORAGE_TYPES


def list_bag_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        names = read_mapping(path / METADATA_FILE)["rosbag2_bagfile_information"]
        files = [path / PurePath(name).name for name in names["relative_file_paths"]]
    except (UserError, KeyError, TypeError) as error:
        raise UserError(f"{path / METADATA_FILE} lists no files: run `ros2 bag reindex`") from error
    if missing := [file for file in files if not file.exists()]:
        raise UserError(f"the bag file {missing[0]} is missing: restore it, or `ros2 bag reindex`")
    return files


@contextmanager
def _open_file(path: Path) -> Iterator[Storage]:
    try:
        with open_storage(path) as storage:
            yield storage
    except (UserError, PermissionError, ModuleNotFoundError):
        raise
    except Exception as error:  # each library raises its own error types for corrupt data
        message = f"cannot read the bag {path}: {get_first_line(error)}"
        with path.open("rb") as file:
            has_header = file.read(5) in (b"\x89MCAP", b"#ROSB")
        if has_header and (command := RECOVERY_COMMANDS.get(path.suffix.lower())):
            message += f". It is truncated or corrupt: try `{command}`"
        raise UserError(message) from error


def read_bag(path: Path, topics: Sequence[str]) -> list[Recording]:
    """Return a recording for each of `topics` in the bag, or for each camera if that is empty."""
    files, counts, seconds = list_bag_files(path), Counter[Channel](), 0.0
    probes: dict[Channel, list[bytes]] = {}
    for file in files:
        with _open_file(file) as storage:
            counts += storage.message_counts
            seconds += storage.duration_seconds
            for channel in +storage.message_counts:
                if _is_image(channel) and not topics and channel not in probes:
                    probes[channel] = list(islice(storage.iter_messages(channel), PROBED_MESSAGES))
    channels, account = sorted(filter(_is_image, counts)), SourceAccount(path)
    if topics:
        requested = {topic.strip("/") for topic in topics}
        selected = [channel for channel in channels if channel.topic.strip("/") in requested]
    else:
        selected = _select_cameras(probes, counts, account)
    if not selected:
        missing = f"none of {', '.join(topics)}" if topics else "no camera frames"
        image_topics = ", ".join(channel.topic for channel in channels)
        all_topics = ", ".join(channel.topic for channel in counts) or "no topics"
        listed = f"Its image topics, for --topics: {image_topics or f'none, among {all_topics}'}"
        raise UserError(
            "; ".join([f"the bag {path} has {missing}. {listed}", *account.format_items()])
        )
    if account.format_items():
        account.log_summary(f"using {', '.join(channel.topic for channel in selected)}")
    return [
        Recording(
            source=path,
            topic=channel.topic,
            count=counts[channel],
            fps=counts[channel] / max(seconds, 1e-9),
            iter_decoders=partial(_iter_decoders, files, channel),
        )
        for channel in selected
    ]


def _is_image(channel: Channel) -> bool:
    return channel.message_type in (RAW_TYPE, COMPRESSED_TYPE)


def _select_cameras(
    probes: dict[Channel, list[bytes]], counts: Counter[Channel], account: SourceAccount
) -> list[Channel]:
    """Select one decodable transport per camera: the one with most frames, or else the raw one."""
    transports, ambiguous = defaultdict(list), []
    for channel in sorted(probes):
        try:
            encoding = _probe_encoding(channel, probes[channel])
        except UserError as error:
            account.add_item("undecodable image topics skipped", f"{channel.topic}: {error}")
            continue
        camera, _, suffix = channel.topic.rpartition("/")
        camera = camera if f"/{suffix}" in TRANSPORT_SUFFIXES else channel.topic
        if "detections_image" in channel.topic:
            account.add_item("debug image topics skipped", channel.topic)
        elif encoding.startswith(("16UC1", "mono16")) and "depth" in channel.topic.lower():
            account.add_item("depth topics skipped", channel.topic)
        else:
            transports[camera].append(channel)
            if encoding.startswith("16UC1"):
                ambiguous.append(camera)
    # 16UC1 is the encoding of depth images, so it is a camera only if the bag has no other.
    for camera in dict.fromkeys(ambiguous if transports.keys() - ambiguous else ()):
        del transports[camera]
        account.add_item("16UC1 topics skipped, which --topics can select", camera)
    selected = []
    for channels in transports.values():
        best, *others = sorted(channels, key=lambda c: (-counts[c], c.message_type != RAW_TYPE))
        selected.append(best)
        for channel in others:
            account.add_item("duplicate transports skipped", channel.topic)
    return selected


def _probe_encoding(channel: Channel, messages: Sequence[bytes]) -> str:
    """Return the encoding of the first decodable message, or raise the first one's error."""
    errors = []
    for content in messages:
        try:
            message = _deserialize(content, channel)
            decode_frame(message)
            return str(message.encoding if channel.message_type == RAW_TYPE else message.format)
        except UserError as error:
            errors.append(error)
    raise errors[0]


@cache
def _get_typestore(encoding: str) -> Any:
    """The image types have never changed, so the bag's own definitions are not needed."""
    from rosbags.typesys import Stores, get_typestore

    return get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)


def _deserialize(content: bytes, channel: Channel) -> Any:
    from rosbags.serde import SerdeError

    typestore = _get_typestore(channel.encoding)
    try:
        if channel.encoding != "ros1":
            content = decompress_message(content, channel)
            return typestore.deserialize_cdr(content, channel.message_type)
        try:
            return typestore.deserialize_ros1(content, channel.message_type)
        except (SerdeError, AssertionError):  # newer RealSense SDKs append a field to each image
            content = content[:-REALSENSE_TRAILER_BYTES]
            return typestore.deserialize_ros1(content, channel.message_type)
    except Exception as error:  # the generated deserializers raise many types for corrupt data
        raise UserError(f"a message is corrupt: {get_first_line(error)}") from error


def _iter_decoders(files: Sequence[Path], channel: Channel) -> Iterator[FrameDecoder]:
    def decode_message(content: bytes) -> Image:
        return decode_frame(_deserialize(content, channel))

    for file in files:
        with _open_file(file) as storage:
            if storage.message_counts[channel]:
                for content in storage.iter_messages(channel):
                    yield partial(decode_message, content)
