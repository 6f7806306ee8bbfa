"""The node's parameters, each declared once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node

from kd_vision.runtime.preprocessing import SIZE_RANGE, SIZE_STEP
from kd_vision.runtime.providers import MAX_THREADS, PROVIDER_CHOICES
from kd_vision.utils.errors import UserError

TYPE_DESCRIPTIONS = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    tuple: "a list of names",
}


def _declare_field(default: Any, description: str, live: bool = False, **limits: Any) -> Any:
    """A `live` parameter may change at run time. `limits` are `span`, `step` and `choices`."""
    return field(default=default, metadata={"description": description, "live": live, **limits})


@dataclass(frozen=True)
class Parameters:
    model: str = _declare_field(
        "", "A model file, a run directory or a third-party detector. Empty: the bundled one.", True
    )
    class_names: tuple[str, ...] = _declare_field(
        (), "A third-party model's classes by id, or a .txt file of them. Empty: its own.", True
    )
    size: int = _declare_field(
        0,
        "The network input's long side, a multiple of 32. 0: the model's.",
        True,
        span=(0, SIZE_RANGE[1]),
        step=SIZE_STEP,
    )
    score_threshold: float = _declare_field(
        -1.0,
        "The lowest score to publish, from 0 to 1. -1: the model's, for that size.",
        True,
        span=(-1.0, 1.0),
    )
    classes: tuple[str, ...] = _declare_field((), "The classes to publish. Empty: all.", True)
    max_rate: float = _declare_field(
        0.0, "Maximum frames per second per camera. 0: no limit.", True, span=(0.0, 1000.0)
    )
    latency_budget_ms: float = _declare_field(
        0.0,
        "Use the largest of the model's sizes, up to `size` or else the frames' own, at which a "
        "frame takes no longer. 0: off.",
        True,
        span=(0.0, 10_000.0),
    )
    tracking: bool = _declare_field(False, "Give each object an id that follows it.", True)
    depth_scale: float = _declare_field(
        0.0,
        "Meters per unit of the depth images. 0: 0.001 for 16UC1, and 1 for 32FC1.",
        True,
        span=(0.0, 1000.0),
    )
    ground_height: float = _declare_field(
        0.0,
        "The ground's z in `target_frame`, in meters, for the cameras without depth.",
        True,
        span=(-100_000.0, 100_000.0),
    )
    image_topics: tuple[str, ...] = _declare_field(
        ("image",), "The cameras, raw or compressed. They share one copy of the model."
    )
    image_transport: str = _declare_field(
        "raw",
        "`compressed` adds `/compressed` to each camera's name, after remapping.",
        choices=("raw", "compressed"),
    )
    detection_topics: tuple[str, ...] = _declare_field(
        (), "One output per camera. Empty: `detections` beside each camera's topic."
    )
    depth_topics: tuple[str, ...] = _declare_field(
        (), "For 3D, a depth image per camera. An empty name: none for that one."
    )
    camera_info_topics: tuple[str, ...] = _declare_field(
        (), "For 3D, one per camera. Empty: `camera_info` beside each camera's topic."
    )
    depth_camera_info_topics: tuple[str, ...] = _declare_field(
        (), "For depth in another frame, one per camera. Empty: `camera_info` beside the depth."
    )
    image_geometry: str = _declare_field(
        "auto",
        "For 3D: `raw` uses K and D, `rectified` uses P, and `auto` goes by the topic's name.",
        choices=("auto", "raw", "rectified"),
    )
    target_frame: str = _declare_field(
        "", "The TF frame of the 3D boxes and markers. Empty: the image's."
    )
    capture_directory: str = _declare_field(
        "", "Save the frames with uncertain detections there, for training. Empty: off."
    )
    capture_quota_mb: int = _declare_field(
        1000, "Capturing pauses while that directory holds this much.", span=(1, 10**7)
    )
    provider: str = _declare_field(
        "auto", "`auto`, `tensorrt`, `cuda`, `cuda-graph` or `cpu`.", choices=PROVIDER_CHOICES
    )
    threads: int = _declare_field(
        0,
        "CPU threads for the network. 0: one for small inputs, and two for large ones.",
        span=(0, MAX_THREADS),
    )
    warm_up_frames: tuple[str, ...] = _declare_field(
        ("640x480", "1280x720"), "Frames of these shapes find the model warm."
    )
    autostart: bool = _declare_field(True, "Configure and activate at the start.")

    @classmethod
    def declare(cls, node: Node) -> "Parameters":
        overrides = {
            f.name: value for f in fields(cls) if (value := read_override(node, f.name)) is not None
        }
        parameters = cls().with_values(overrides)
        for parameter in fields(cls):
            value = getattr(parameters, parameter.name)
            # ROS cannot represent an empty string array.
            value = (list(value) or [""]) if isinstance(value, tuple) else value
            node.declare_parameter(
                parameter.name, value, _create_descriptor(parameter), ignore_override=True
            )
        return parameters

    def with_values(self, values: Mapping[str, Any]) -> "Parameters":
        """Return a copy with the validated `values`. Unknown names are ignored."""
        changed_fields = [parameter for parameter in fields(self) if parameter.name in values]
        return replace(
            self,
            **{
                parameter.name: _validate_value(parameter, values[parameter.name])
                for parameter in changed_fields
            },
        )


def read_override(node: Node, name: str) -> Any:
    """Return a parameter's start-up override, of any type, or None."""
    if node.has_parameter(name):
        return node.get_parameter(name).value
    value = node.declare_parameter(name, None, ParameterDescriptor(dynamic_typing=True)).value
    if node.has_parameter(name):
        node.undeclare_parameter(name)
    return value


def _create_descriptor(parameter: Any) -> ParameterDescriptor:
    metadata = parameter.metadata
    # Types are validated here, because rclpy rejects 1 for 1.0, and an empty list for any list.
    descriptor = ParameterDescriptor(
        description=metadata["description"], read_only=not metadata["live"], dynamic_typing=True
    )
    if "choices" in metadata:
        descriptor.additional_constraints = f"one of {', '.join(metadata['choices'])}"
    if "span" in metadata:
        span = dict(zip(("from_value", "to_value"), metadata["span"], strict=True))
        if isinstance(parameter.default, int):
            descriptor.integer_range = [IntegerRange(**span, step=metadata.get("step", 1))]
        else:
            descriptor.floating_point_range = [FloatingPointRange(**span)]
    return descriptor


def _validate_value(parameter: Any, value: Any) -> Any:
    value_type, metadata = type(parameter.default), parameter.metadata

    def create_error(expected: str) -> UserError:
        return UserError(f"the parameter {parameter.name} must be {expected}, not {value!r}")

    if value_type is tuple:
        names = [value] if isinstance(value, str) else value
        if not hasattr(names, "__iter__") or not all(isinstance(name, str) for name in names):
            raise create_error(TYPE_DESCRIPTIONS[value_type])
        return tuple(names) if any(names) else ()
    if type(value) is not value_type and (value_type, type(value)) != (float, int):
        raise create_error(TYPE_DESCRIPTIONS[value_type])
    if "span" in metadata and not metadata["span"][0] <= value <= metadata["span"][1]:
        raise create_error("from {:g} to {:g}".format(*metadata["span"]))
    if "step" in metadata and value % metadata["step"]:
        raise create_error(f"a multiple of {metadata['step']}")
    if "choices" in metadata and value not in metadata["choices"]:
        raise create_error(f"one of {', '.join(metadata['choices'])}")
    return value_type(value)
