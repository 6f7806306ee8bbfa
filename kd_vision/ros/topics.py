"""Resolves the topics that each camera reads and writes."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kd_vision.ros.parameters import Parameters
from kd_vision.utils.errors import UserError

COMPRESSED_SUFFIX = "/compressed"


class Topics(NamedTuple):
    """Fully qualified names, after remapping. The 3D ones are empty if they are not used."""

    image: str
    depth: str
    camera_info: str
    depth_camera_info: str
    detections: str
    debug_image: str
    compressed_debug_image: str
    detections_3d: str
    markers: str
    points: str


def get_sibling_topic(image_topic: str, name: str) -> str:
    """`/front/image_raw` and `/front/image_raw/compressed` give `/front/NAME`."""
    return f"{image_topic.removesuffix(COMPRESSED_SUFFIX).rpartition('/')[0]}/{name}"


def is_rectified_topic(topic: str) -> bool:
    """By image_pipeline's convention, as in `image_rect_color` and `image_rect_raw`."""
    return not {"rect", "rectified"}.isdisjoint(re.split("[/_]", topic))


def resolve_camera_topics(parameters: Parameters, resolve: Callable[[str], str]) -> list[Topics]:
    """`resolve` expands and remaps a name."""
    count = len(parameters.image_topics)
    if not count:
        raise UserError("image_topics is empty")
    columns = []
    for name in (
        "image_topics",
        "detection_topics",
        "depth_topics",
        "camera_info_topics",
        "depth_camera_info_topics",
    ):
        columns.append(names := getattr(parameters, name) or [""] * count)
        if len(names) != count:
            raise UserError(
                f"{name} has {len(names)} names, and image_topics {count}: give one for each"
            )
    cameras = []
    for image, output, depth, info, depth_info in zip(*columns, strict=True):
        image = resolve(image)
        if parameters.image_transport == "compressed":
            image = image.removesuffix(COMPRESSED_SUFFIX) + COMPRESSED_SUFFIX
        output = resolve(output or get_sibling_topic(image, "detections"))
        debug_image = resolve(f"{output}_image")
        depth = depth and resolve(depth)
        has_3d = depth or parameters.target_frame
        cameras.append(
            Topics(
                image,
                depth,
                has_3d and resolve(info or get_sibling_topic(image, "camera_info")),
                depth and resolve(depth_info or get_sibling_topic(depth, "camera_info")),
                output,
                debug_image,
                debug_image + COMPRESSED_SUFFIX,
                has_3d and resolve(f"{output}_3d"),
                has_3d and resolve(f"{output}_markers"),
                has_3d and resolve(f"{output}_points"),
            )
        )
    _reject_topic_conflicts(cameras)
    return cameras


def _reject_topic_conflicts(cameras: list[Topics]) -> None:
    for index, camera in enumerate(cameras):
        for other in cameras[:index]:
            if other.image == camera.image:
                raise UserError(f"image_topics names {camera.image} twice")
            if other.detections == camera.detections:
                raise UserError(
                    f"{other.image} and {camera.image} would both publish on {camera.detections}: "
                    "set detection_topics"
                )
    # Cameras may share a depth topic or a CameraInfo topic. Every other name must be unique.
    uses = Counter(name for camera in cameras for name in (camera.image, *camera[4:]))
    uses.update({camera.depth for camera in cameras})
    uses.update({name for c in cameras for name in (c.camera_info, c.depth_camera_info)})
    if shared := [name for name, count in uses.items() if name and count > 1]:
        raise UserError(f"{shared[0]} cannot carry two of the node's inputs and outputs")
