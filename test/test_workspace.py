"""The package as colcon installs it, away from the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from catkin_pkg.package import parse_package
from support import IMAGE_DIRECTORY, ROOT, load_image

from kd_vision.cli.main import COMMANDS
from kd_vision.ros.detector_client import DetectorClient
from kd_vision.ros.messages import create_image_message

needs_launch = pytest.mark.skipif(
    not (find_spec("launch_ros") and shutil.which("ros2")),
    reason="ros2 launch has no wheel: source a ROS 2 installation to run this",
)


def copy_checkout(directory):
    hidden = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "install")
    return shutil.copytree(ROOT, directory, symlinks=True, ignore=hidden)


def build_workspace(directory, *options):
    copy_checkout(directory / "src/kd_vision")
    subprocess.run([sys.executable, "-m", "colcon", "build", *options], cwd=directory, check=True)
    return directory


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = build_workspace(tmp_path_factory.mktemp("workspace"))
    shutil.rmtree(directory / "src")
    return directory


def start_in_workspace(workspace, *command):
    """A process in the workspace, with this virtual environment active."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        ["bash", "-c", '. install/setup.bash && exec "$@"', "bash", *map(str, command)],
        cwd=workspace,
        env=os.environ | {"PATH": path, "ROS_LOG_DIR": str(workspace / "log")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_what_ros2_run_starts_finds_the_environments_packages_and_the_installed_model(workspace):
    executables = workspace / "install/kd_vision/lib/kd_vision"
    assert {p.name for p in executables.iterdir() if os.access(p, os.X_OK)} == {
        *COMMANDS,
        "kd_vision",
    }
    assert (
        "person"
        in start_in_workspace(workspace, executables / "detect", IMAGE_DIRECTORY).communicate()[0]
    )
    stdout, _ = start_in_workspace(
        workspace, executables / "benchmark", "--seconds", 0.01
    ).communicate()
    assert str(workspace / "install/kd_vision/share/kd_vision/models/model.onnx") in stdout


def assert_serves(process, ros, namespace):
    with process:
        try:
            probe = DetectorClient(ros, process, (f"{namespace}/image", f"{namespace}/detections"))
            assert probe.request_detections(
                create_image_message(load_image("astronaut"))
            ).detections
        finally:
            process.terminate()
        return process.communicate()[0]


def test_the_node_runs_from_a_symlink_install(tmp_path, ros):
    node = (
        build_workspace(tmp_path, "--symlink-install")
        / "install/kd_vision/lib/kd_vision/detector_node"
    )
    process = start_in_workspace(tmp_path, node, "--ros-args", "-r", "__ns:=/linked")
    assert str(tmp_path) in assert_serves(process, ros, "/linked")


def test_the_node_runs_from_a_wheel_that_replaces_no_numpy_or_onnx_runtime(tmp_path, ros):
    source, prefix = copy_checkout(tmp_path / "source"), tmp_path / "prefix"
    options = "--no-deps", "--no-build-isolation", "--ignore-installed", "--prefix", prefix
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    shutil.rmtree(source)
    (metadata,) = prefix.rglob("kd_vision-*.dist-info/METADATA")
    needs = [line for line in metadata.read_text().splitlines() if line.startswith("Requires-Dist")]
    always = " ".join(line for line in needs if "extra ==" not in line)
    assert "numpy>=1.21 " in always
    assert not any(name in always for name in ("onnxruntime", "opencv", "torch"))
    process = subprocess.Popen(
        [prefix / "bin/kd_vision", "detector_node", "--ros-args", "-r", "__ns:=/wheel"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(metadata.parents[1]), *sys.path[1:]])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert str(prefix / "share/kd_vision/models") in assert_serves(process, ros, "/wheel")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # catkin_pkg's use of pyparsing
@pytest.mark.parametrize(("distro", "expected"), [("humble", False), ("jazzy", True)])
def test_rosdep_installs_no_pip_package_on_humble_where_it_would_replace_numpy(distro, expected):
    package = parse_package(str(ROOT))
    package.evaluate_conditions({"ROS_DISTRO": distro})
    names = [item.name for item in package.exec_depends if item.evaluated_condition]
    assert any(name.endswith("-pip") for name in names) == expected


def assert_launch_tracks_objects(workspace, ros, *arguments):
    """The launched node must track on /camera/image_raw."""
    with start_in_workspace(workspace, "ros2", "launch", "-n", *arguments) as launch:
        try:
            client = DetectorClient(ros, launch, ("/camera/image_raw", "/camera/detections"))
            response = client.request_detections(create_image_message(load_image("astronaut")))
        finally:
            launch.send_signal(signal.SIGINT)
            output = launch.communicate()[0]
            print(output)
    assert response.detections[0].id
    assert "process has finished cleanly" in output
    assert launch.returncode == 0


@needs_launch
@pytest.mark.parametrize("sections", [("/**", "/detector"), ("/detector", "/**")])
def test_launch_arguments_override_every_section_of_the_config(workspace, ros, tmp_path, sections):
    values = "{ros__parameters: {model: gone, tracking: false, image_topics: [other]}}"
    (config := tmp_path / "config.yaml").write_text("".join(f"{s}: {values}\n" for s in sections))
    arguments = "image:=/camera/image_raw", f"model:={ROOT / 'models'}", "tracking:=true"
    assert_launch_tracks_objects(
        workspace, ros, "kd_vision", "detector.launch.py", f"config:={config}", *arguments
    )


@needs_launch
def test_documented_include_does_not_inherit_its_parents_arguments(workspace, ros, tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.+?)```", (ROOT / "docs/node.md").read_text())
    (parent := tmp_path / "robot.launch.py").write_text(code)
    assert_launch_tracks_objects(workspace, ros, parent, "model:=burger", "config:=robot.yaml")


@needs_launch
def test_launch_fails_when_the_node_cannot_start(workspace, ros):
    launch = start_in_workspace(
        workspace, "ros2", "launch", "kd_vision", "detector.launch.py", "model:=gone"
    )
    assert "the model gone does not exist" in launch.communicate()[0]
    assert launch.returncode != 0
