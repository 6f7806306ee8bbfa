"""What several test files share."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from kd_vision.cli.main import Parser
from kd_vision.utils.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
IMAGE_DIRECTORY = ROOT / "pictures"
NO_INT8 = "--cpu-int8"  # without a value. It halves the export of a test that is not about INT8.
DEBIAN_CV_BRIDGE = Path("/usr/lib/python3/dist-packages/cv_bridge")


def load_image(name):
    return cv2.imread(str(IMAGE_DIRECTORY / f"{name}.jpg"))


def build_command(*arguments):
    return [sys.executable, "-m", "kd_vision", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=600, **options
    )


def run_expecting_success(*arguments, **options):
    result = run_command(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_expecting_error(*arguments, **options):
    """Run a command that must fail, and return its single error line."""
    result = run_command(*arguments, **options)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("kd_vision: error: ")
    return line


def run_train_in_process(*arguments):
    """Run `train` without the seconds that a new process needs to import the trainer."""
    from kd_vision.cli import main, train

    train.run(main.Parser(), list(map(str, arguments)))


def call_expecting_error(command, *arguments):
    """Like `run_expecting_error`, but in this process, which saves the import of torch."""
    module = importlib.import_module(f"kd_vision.cli.{command}")
    with pytest.raises(UserError) as error:
        module.run(Parser(), list(map(str, arguments)))
    return str(error.value)


def load_checkpoint(directory):
    import torch

    return torch.load(directory / "checkpoint.pt", weights_only=True)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        cv2.imwrite(str(path), content)
    return path


def write_coco(directory, images, classes):
    """`images` maps a file name to its pixels and its (class index, box, crowd) triples."""
    (directory / "images").mkdir(parents=True)
    categories = [{"id": 2 * i + 1, "name": name} for i, name in enumerate(classes)]
    document = {"images": [], "annotations": [], "categories": categories}
    for image_id, (name, (pixels, objects)) in enumerate(images.items(), 1):
        cv2.imwrite(str(directory / "images" / name), pixels)
        height, width = pixels.shape[:2]
        document["images"].append(
            {"id": image_id, "file_name": name, "width": width, "height": height}
        )
        for index, (x1, y1, x2, y2), crowd in objects:
            document["annotations"].append(
                {
                    "id": len(document["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": 2 * index + 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": int(crowd),
                }
            )
    (directory / "labels.json").write_text(json.dumps(document))
    return directory / "labels.json"


def write_bag(path, topics, storage="sqlite3", compression=None):
    """`topics` maps a name to frames. Those of one that ends in `compressed` go as JPEG."""
    from rosbags import rosbag1, rosbag2
    from rosbags.typesys import Stores, get_typestore

    ros1 = storage == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_JAZZY)
    if ros1:
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(
            path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()]
        )
        if compression:
            writer.set_compression(
                rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD
            )
    stamp = store.types["builtin_interfaces/msg/Time"](0, 0)
    header = store.types["std_msgs/msg/Header"](*[0] * ros1, stamp, "camera")
    with writer:
        for topic, frames in topics.items():
            jpeg = topic.endswith("compressed")
            message_type = f"sensor_msgs/msg/{'Compressed' * jpeg}Image"
            connection = writer.add_connection(topic, message_type, typestore=store)
            for number, frame in enumerate(frames):
                if jpeg:
                    fields = "jpeg", cv2.imencode(".jpg", frame)[1].ravel()
                else:
                    pixels = np.ascontiguousarray(frame[..., ::-1] if frame.ndim == 3 else frame)
                    encoding = "rgb8" if frame.ndim == 3 else "16UC1"
                    data = pixels.view(np.uint8).ravel()
                    fields = *frame.shape[:2], encoding, 0, pixels.strides[0], data
                serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
                message = serialize(store.types[message_type](header, *fields), message_type)
                writer.write(connection, (number + 1) * 10**8, message)
    return path


def write_video(path, frames, codec="MJPG"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, (160, 120))
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def write_shapes(directory, count, seed):
    random, images = np.random.default_rng(seed), {}
    for number in range(count):
        pixels, objects = random.integers(40, 120, (120, 160, 3), np.uint8), []
        for left in (0, 80):
            x, y, r = (
                left + int(random.integers(25, 55)),
                *random.integers((30, 14), (90, 24)).tolist(),
            )
            color = random.integers(170, 256, 3).tolist()
            if random.random() < 0.5:
                cv2.circle(pixels, (x, y), r, color, -1)
                objects.append((0, (x - r, y - r, x + r + 1, y + r + 1), False))
            else:
                cv2.rectangle(pixels, (x - 8, y - r), (x + 7, y + r - 1), color, -1)
                objects.append((1, (x - 8, y - r, x + 8, y + r), False))
        images[f"{number:03}.png"] = pixels, objects
    return write_coco(directory, images, ["disc", "<b>bar"])


def build_splits(config, val=()):
    """The trainer's dataset splits, for sources that are image files."""
    from kd_vision.data.sources import read_parts
    from kd_vision.training.dataset.builder import open_sources, pseudo_label, split_dataset

    sources = open_sources(config, read_parts(config.data), val, config.output / "frames")
    return split_dataset(sources, pseudo_label(sources, config))
