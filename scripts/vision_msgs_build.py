"""Generates the vision_msgs types that the node uses, which have no wheel, with ROS's own tools."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# Names, types and order make the wire format. A test holds the resulting type hashes.
HEADER = "std_msgs/Header header"
MESSAGES = {
    "Point2D": ["float64 x", "float64 y"],
    "Pose2D": ["Point2D position", "float64 theta"],
    "BoundingBox2D": ["Pose2D center", "float64 size_x", "float64 size_y"],
    "ObjectHypothesis": ["string class_id", "float64 score"],
    "ObjectHypothesisWithPose": [
        "ObjectHypothesis hypothesis",
        "geometry_msgs/PoseWithCovariance pose",
    ],
    "Detection2D": [
        HEADER,
        "ObjectHypothesisWithPose[] results",
        "BoundingBox2D bbox",
        "string id",
    ],
    "Detection2DArray": [HEADER, "Detection2D[] detections"],
    "BoundingBox3D": ["geometry_msgs/Pose center", "geometry_msgs/Vector3 size"],
    "Detection3D": [
        HEADER,
        "ObjectHypothesisWithPose[] results",
        "BoundingBox3D bbox",
        "string id",
    ],
    "Detection3DArray": [HEADER, "Detection3D[] detections"],
    "VisionInfo": [HEADER, "string method", "string database_location", "int32 database_version"],
    "VisionClass": ["uint16 class_id", "string class_name"],
    "LabelInfo": [HEADER, "VisionClass[] class_map", "float32 threshold"],
}
PACKAGE_XML = """<package format="3">
  <name>vision_msgs</name>
  <version>0.0.0</version>
  <description>The vision_msgs types that kd_vision uses</description>
  <maintainer email="maintainers@kd-vision.example">kd_vision maintainers</maintainer>
  <license>Apache-2.0</license>
  <buildtool_depend>ament_cmake</buildtool_depend>
  <depend>std_msgs</depend>
  <depend>geometry_msgs</depend>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
"""
CMAKE_LISTS = """cmake_minimum_required(VERSION 3.20)
project(vision_msgs)
foreach(package ament_cmake rosidl_default_generators std_msgs geometry_msgs)
  find_package(${package} REQUIRED)
endforeach()
file(GLOB messages RELATIVE ${CMAKE_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(vision_msgs ${messages} DEPENDENCIES std_msgs geometry_msgs)
ament_package()
"""


def clear_foreign_includes(prefix: Path) -> None:
    """The wheels name include directories of the machine that built them."""
    for path in prefix.glob("share/*/cmake/*generator_pyExport.cmake"):
        text = re.sub(r'(INTERFACE_INCLUDE_DIRECTORIES) ".*"', r'\1 ""', path.read_text())
        path.unlink()  # it may be a hard link into the installer's cache
        path.write_text(text)


def build(prefix: Path) -> None:
    """Build with the virtual environment at `prefix`, and install into it."""
    clear_foreign_includes(prefix)
    environment = os.environ | {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": str(prefix),
        "AMENT_PREFIX_PATH": str(prefix),
    }
    environment.pop("_ROS_WHEELS_BOOTSTRAP_COMPLETE", None)
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory)
        (source / "msg").mkdir()
        for name, fields in MESSAGES.items():
            (source / "msg" / f"{name}.msg").write_text("\n".join(fields) + "\n")
        (source / "package.xml").write_text(PACKAGE_XML)
        (source / "CMakeLists.txt").write_text(CMAKE_LISTS)
        config = {
            "CMAKE_BUILD_TYPE": "MinSizeRel",
            "CMAKE_PREFIX_PATH": prefix,
            "CMAKE_INSTALL_PREFIX": prefix,
            "Python3_EXECUTABLE": prefix / "bin" / "python",
            "BUILD_TESTING": "OFF",
        }
        configure = ["-B", "build", "-G", "Ninja", *(f"-D{k}={v}" for k, v in config.items())]
        for arguments in (configure, ["--build", "build", "--target", "install"]):
            done = subprocess.run(
                ["cmake", *arguments], cwd=source, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(
                    f"{done.stdout[-4000:]}{done.stderr[-4000:]}\nBuilding vision_msgs failed."
                )
