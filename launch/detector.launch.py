"""ros2 launch kd_vision detector.launch.py image:=TOPIC model:=FILE"""

from pathlib import Path

from ament_index_python.packages import get_package_share_directory
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.events.process import ProcessExited
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import Parameter, ParameterValue

from launch import LaunchContext, LaunchDescription


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"expected true or false, not {text!r}")
    return text.lower() == "true"


# An argument that is left empty keeps the config file's value.
OVERRIDES = {
    "model": (str, "A model file, a run directory or a third-party detector."),
    "class_names": (str, "A .txt file with a third-party model's class names, one per line."),
    "size": (int, "The network input's long side."),
    "score_threshold": (float, "The lowest score to publish."),
    "max_rate": (float, "Maximum frames per second per camera."),
    "latency_budget_ms": (float, "Use the largest input size at which a frame takes no longer."),
    "tracking": (parse_bool, "Give each object an id that follows it."),
    "image_transport": (str, "raw or compressed."),
    "use_sim_time": (parse_bool, "Stamp diagnostics by /clock."),
    "target_frame": (str, "The TF frame of the 3D boxes and markers."),
    "ground_height": (float, "The ground's z in target_frame, for 3D without depth."),
    "depth_scale": (float, "Meters per unit of the depth image."),
    "image_geometry": (str, "For 3D: auto, raw or rectified."),
    "capture_directory": (str, "Save the frames with uncertain detections there."),
    "provider": (str, "auto, tensorrt, cuda, cuda-graph or cpu."),
    "threads": (int, "CPU threads."),
}
TOPICS = {
    "image": "The camera's topic. Detections go beside it.",
    "depth": "For 3D, a depth image.",
    "camera_info": "For 3D, its calibration. By default, camera_info beside the camera's topic.",
    "depth_camera_info": "For depth in another frame. By default, camera_info beside the depth.",
}


def raise_on_node_failure(event: ProcessExited, context: LaunchContext) -> None:
    """By default, launch exits with status 0 after its node has failed."""
    if event.returncode and not context.is_shutdown:
        raise RuntimeError(f"the detector stopped with status {event.returncode}")


def create_node(context: LaunchContext) -> list[Node]:
    arguments = context.launch_configurations
    if not Path(arguments["config"]).is_file():
        raise FileNotFoundError(f"the config {arguments['config']} does not exist")
    overrides = {
        name: ParameterValue(value := parse(arguments[name]), value_type=type(value))
        for name, (parse, _) in OVERRIDES.items()
        if arguments[name]
    }
    for name in TOPICS:
        if arguments[name]:
            overrides[f"{name}_topics"] = ParameterValue([arguments[name]], value_type=list[str])
    # ROS merges parameters by section, and either section may win. The dictionary overrides the
    # node's own, provided that `namespace` is not None, and the rules override `/**`.
    rules = [
        Parameter(name, value.value, value_type=value.value_type)
        for name, value in overrides.items()
    ]
    node = Node(
        package="kd_vision",
        executable="detector_node",
        name="detector",
        namespace=arguments["namespace"],  # empty: the root, or the namespace that a parent pushed
        parameters=[arguments["config"], overrides, *rules],
        output="screen",
        on_exit=raise_on_node_failure,
    )
    return [node]


def generate_launch_description() -> LaunchDescription:
    config = Path(get_package_share_directory("kd_vision"), "config", "detector.yaml")
    arguments = {
        **{name: ("", description) for name, description in TOPICS.items()},
        **{name: ("", description) for name, (_, description) in OVERRIDES.items()},
        "namespace": ("", "The node's namespace."),
        "config": (str(config), "A YAML file of parameters."),
    }
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in arguments.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=create_node)])
