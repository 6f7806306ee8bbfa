"""3D results, from a depth camera and from the ground plane."""

import array
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from builtin_interfaces.msg import Time
from camera_support import FORWARD_QUATERNION, render_depth
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Quaternion, TransformStamped, Vector3
from node_fixture import LATCHED, get_class_names
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_msgs.msg import Header
from support import DEBIAN_CV_BRIDGE, load_image
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from kd_vision.ros.messages import create_image_message, get_stamp_seconds
from kd_vision.ros.topics import is_rectified_topic
from kd_vision.runtime.rigid_transform import RigidTransform

HAS_TF = bool(find_spec("tf2_ros"))
needs_tf = pytest.mark.skipif(
    not HAS_TF, reason="tf2_ros has no wheel: source a ROS 2 installation to run this"
)
FOCAL = 400.0
INFO = CameraInfo(width=512, height=512, k=[FOCAL, 0.0, 255.5, 0.0, FOCAL, 255.5, 0.0, 0.0, 1.0])


def create_depth_frame(encoding, header):
    """At half the image's size: a person at 2 m, full of holes, before a wall at 9 m."""
    meters = np.full((256, 256), 9.0)
    meters[20:, 45:150] = 2
    holes = np.random.default_rng(0).random(meters.shape) < 0.4
    meters[holes] = 0 if encoding == "16UC1" else np.nan
    stored = (1000 * meters).astype("<u2") if encoding == "16UC1" else meters.astype(">f4")
    frame = Image(header=header, width=256, height=256, encoding=encoding, step=stored.strides[0])
    frame.is_bigendian, frame.data = int(encoding == "32FC1"), array.array("B", stored.tobytes())
    return frame


@pytest.mark.parametrize("with_cv_bridge", [False, True])
def test_node_publishes_3d_boxes_without_delaying_2d(start, with_cv_bridge, tmp_path, monkeypatch):
    if with_cv_bridge:
        if not DEBIAN_CV_BRIDGE.is_dir():
            pytest.skip("needs Debian's python3-cv-bridge")
        (tmp_path / "cv_bridge").symlink_to(DEBIAN_CV_BRIDGE)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    fixture = start(depth_topics=["depth"], classes=["person"], tracking=True)
    camera, frame = fixture.camera(), create_image_message(load_image("astronaut"))
    frame.header.frame_id = "optical"
    info, depth = fixture.publisher(CameraInfo, "camera_info"), fixture.publisher(Image, "depth")
    detections_3d = fixture.subscribe(Detection3DArray, "detections_3d")
    markers = fixture.subscribe(MarkerArray, "detections_markers")
    detections_2d = camera.request_detections(frame)
    assert get_class_names(detections_2d)[0] == "person"
    assert not detections_3d

    for encoding in ("16UC1", "32FC1"):

        def send(encoding=encoding):
            info.publish(INFO)
            camera.request_detections(frame)
            depth.publish(create_depth_frame(encoding, frame.header))

        def get_latest_results():
            return [item for item in detections_3d if item.header == frame.header and markers]

        send()
        person, box = (
            fixture.wait_until(get_latest_results, send, 0.3)[0].detections[0],
            detections_2d.detections[0].bbox,
        )
        position, center = person.bbox.center.position, box.center.position
        expected = 2 * (center.x - 256) / FOCAL, 2 * (center.y - 256) / FOCAL, 2
        assert (position.x, position.y, position.z) == pytest.approx(expected, abs=0.01)
        assert person.bbox.size.y == pytest.approx(2 * box.size_y / FOCAL, abs=0.01)
        assert person.id
    marker_types = {marker.type for marker in markers[0].markers if marker.action == Marker.ADD}
    assert marker_types == {Marker.CUBE, Marker.TEXT_VIEW_FACING}
    assert "Traceback" not in fixture.log()
    if with_cv_bridge:
        is_compatible = any(DEBIAN_CV_BRIDGE.glob(f"boost/*{EXTENSION_SUFFIXES[0]}"))
        is_loaded = "cv_bridge_boost" in Path(f"/proc/{fixture.process.pid}/maps").read_text()
        assert is_loaded == is_compatible
        if not is_compatible:
            pytest.skip("Debian's cv_bridge targets another Python: only the fallback was tested")


class Scene:
    """Sends the astronaut to a node, with the messages in `inputs`, and reads the 3D results."""

    def __init__(self, start, **parameters):
        self.fixture = fixture = start(classes=["person"], size=256, **parameters)
        self.camera, self.frame = fixture.camera(), create_image_message(load_image("astronaut"))
        self.frame.header.frame_id = "optical"
        self.results = fixture.subscribe(Detection3DArray, "detections_3d")
        self.clouds = fixture.subscribe(PointCloud2, "detections_points")
        self.inputs, self._publishers = {"camera_info": INFO}, {}
        box = self.camera.request_detections(self.frame).detections[0].bbox
        center = np.array([box.center.position.x, box.center.position.y])
        half_size = np.array([box.size_x, box.size_y]) / 2
        self.top_left, self.center, self.bottom_right = (
            (center + sign * half_size - 256) / FOCAL for sign in (-1, 0, 1)
        )

    def set_depth(self, values, frame_id="optical", topic="depth"):
        height, width = values.shape
        data = array.array("B", values.astype("<f4").tobytes())
        self.inputs[topic] = Image(
            width=width, height=height, encoding="32FC1", step=4 * width, data=data
        )
        self.inputs[topic].header.frame_id = frame_id

    def send_inputs(self, stamp=None):
        self.frame.header.stamp = stamp or self.fixture.node.get_clock().now().to_msg()
        for topic, message in self.inputs.items():
            if topic not in self._publishers:
                self._publishers[topic] = self.fixture.publisher(type(message), topic)
            message.header.stamp = self.frame.header.stamp
            self._publishers[topic].publish(message)
        self.camera.camera.publish(self.frame)

    def request_result(self, send=None):
        """Return the first object of a frame that is sent after this call."""
        start_time = self.fixture.node.get_clock().now().nanoseconds / 1e9

        def get_new_results():
            return [item for item in self.results if get_stamp_seconds(item.header) >= start_time]

        return self.fixture.wait_until(get_new_results, send or self.send_inputs, 0.1)[
            0
        ].detections[0]

    def wait_for_warning(self, text, send=None):
        reports = self.fixture.subscribe(DiagnosticArray, "/diagnostics")

        def get_warnings():
            statuses = [status for report in reports for status in report.status]
            return [item for item in statuses if text in item.message and ord(item.level)]

        self.fixture.wait_until(get_warnings, send or self.send_inputs, 0.2)

    def publish_transform(self, publisher, frames, transform, stamp=None):
        from tf2_msgs.msg import TFMessage

        message = TransformStamped(
            header=Header(frame_id=frames[0], stamp=stamp or Time()), child_frame_id=frames[1]
        )
        message.transform.translation = Vector3(
            **dict(zip("xyz", transform.translation.tolist(), strict=True))
        )
        message.transform.rotation = Quaternion(
            **dict(zip("xyzw", transform.quaternion, strict=True))
        )
        publisher.publish(TFMessage(transforms=[message]))


def read_vector(vector):
    return np.array([vector.x, vector.y, vector.z])


def start_scene_with_tf(start, **parameters):
    """Return the scene, and the publishers of its own /tf and /tf_static."""
    from tf2_msgs.msg import TFMessage

    scene = Scene(partial(start, "-r", "/tf:=tf", "-r", "/tf_static:=tf_static"), **parameters)
    publish = partial(scene.fixture.publisher, TFMessage)
    return scene, publish("tf", 100), publish("tf_static", LATCHED)


def test_unusable_depth_gives_a_diagnostic_and_no_3d_until_it_is_corrected(start):
    scene = Scene(start, depth_topics=["depth"])
    scene.set_depth(np.full((64, 64), 1500))
    scene.wait_for_warning("median of 1500 m is implausible")
    assert not scene.results
    assert scene.fixture.set_parameters(depth_scale=0.001) is None
    position = read_vector(scene.request_result().bbox.center.position)
    assert position == pytest.approx([*1.5 * scene.center, 1.5])
    cloud = scene.fixture.wait_until(lambda: scene.clouds)[0]
    points = np.frombuffer(cloud.data, [(field.name, "<f4") for field in cloud.fields])
    assert (cloud.header.frame_id, len(points)) == ("optical", cloud.width)
    assert [points[axis][:256].mean() for axis in "xyz"] == pytest.approx(position, abs=1e-3)

    scene.inputs["camera_info"] = CameraInfo(width=512, height=288, k=INFO.k)
    scene.wait_for_warning("512x288 CameraInfo")
    last_aligned_stamp = get_stamp_seconds(scene.frame.header)
    scene.inputs["camera_info"] = INFO
    scene.set_depth(np.full((64, 64), 1500), "depth_optical")
    scene.camera.spin_until(lambda: False, 0.1)  # beyond the stamps' tolerance
    scene.wait_for_warning("no transform from optical" if HAS_TF else "needs tf2_ros")
    assert get_stamp_seconds(scene.results[-1].header) <= last_aligned_stamp


def test_zero_stamps_use_fresh_depth_only(start):
    scene = Scene(start, depth_topics=["depth"])
    scene.set_depth(np.full((64, 64), 2))
    send = partial(scene.send_inputs, Time())
    scene.fixture.wait_until(lambda: scene.results, send, 0.1)
    del scene.inputs["depth"]
    scene.camera.spin_until(lambda: False, 1)
    scene.results.clear()
    send()
    scene.fixture.wait_until(lambda: "stamp is zero or constant" in scene.fixture.log())
    assert not scene.results


@pytest.mark.parametrize(("geometry", "k1"), [("auto", -0.3), ("rectified", 0)])
def test_raw_image_is_undistorted_and_a_rectified_one_is_not(start, geometry, k1):
    scene = Scene(start, depth_topics=["depth"], image_geometry=geometry)
    k = np.array([[FOCAL, 0, 55.5], [0, FOCAL, 55.5], [0, 0, 1]])  # far from the box's center
    scene.inputs["camera_info"] = CameraInfo(
        width=512, height=512, k=k.ravel(), distortion_model="plumb_bob", d=[-0.3, 0.0, 0.0, 0.0]
    )
    scene.set_depth(np.full((64, 64), 1))
    ray = read_vector(scene.request_result().bbox.center.position)[:2]
    assert ray * (1 + k1 * ray @ ray) == pytest.approx(scene.center + 200 / FOCAL, abs=1e-3)


@pytest.mark.parametrize(
    ("topic", "expected"),
    [("/a/image_rect_color", True), ("/zed/rect/image", True), ("/direct/image_raw", False)],
)
def test_rectified_topic_is_recognized_by_its_name(topic, expected):
    assert is_rectified_topic(topic) == expected


@pytest.mark.skipif(HAS_TF, reason="tf2_ros is installed")
def test_target_frame_without_tf2_ros_stops_the_node_with_the_package_name(start):
    fixture = start(target_frame="map")
    assert fixture.process.wait(60) == 1
    assert "target_frame needs tf2_ros: install the ROS package tf2_ros_py" in fixture.log()


@needs_tf
def test_depth_of_another_frame_is_registered_once_its_transform_arrives(start):
    scene, _, static = start_scene_with_tf(start, depth_topics=["depth/image"])
    to_camera = RigidTransform((0.4, 0, 0.1), (0, 0.02, 0, 1))
    matrix = np.array([[100, 0, 160], [0, 100, 90], [0, 0, 1.0]])
    corners = [[*1.5 * ray, 1.5] for ray in (scene.top_left, scene.bottom_right)]
    values = render_depth(matrix, (320, 180), to_camera, corners, 4)
    scene.set_depth(values, "depth_optical", "depth/image")
    scene.inputs["depth/camera_info"] = CameraInfo(width=320, height=180, k=matrix.ravel())
    scene.wait_for_warning("no transform from optical to depth_optical")
    assert not scene.results
    scene.publish_transform(static, ("optical", "depth_optical"), to_camera)
    position = read_vector(scene.request_result().bbox.center.position)
    assert position == pytest.approx([*1.5 * scene.center, 1.5], abs=0.005)


@needs_tf
def test_target_frame_uses_the_transform_at_the_stamp_also_after_time_jumps_back(start):
    scene, dynamic, _ = start_scene_with_tf(start, depth_topics=["depth"], target_frame="map")
    markers = scene.fixture.subscribe(MarkerArray, "detections_markers")
    scene.set_depth(np.full((64, 64), 2))
    scene.wait_for_warning("no transform from optical to map")
    assert len(scene.camera.received) > 2
    assert not scene.results
    for seconds in (500, 100):
        scene.camera.received.clear()
        scene.results.clear()
        scene.send_inputs(Time(sec=seconds + 1))
        scene.fixture.wait_until(lambda: scene.camera.received)
        for offset in (0, 4):  # after the image, while the robot drives at 1 m/s
            pose = RigidTransform((offset, 0, 1), FORWARD_QUATERNION)
            scene.publish_transform(dynamic, ("map", "optical"), pose, Time(sec=seconds + offset))
        (result,) = scene.fixture.wait_until(lambda: scene.results)
        assert result.header == Header(frame_id="map", stamp=Time(sec=seconds + 1))
        expected = [3, -2 * scene.center[0], 1 - 2 * scene.center[1]]
        assert read_vector(result.detections[0].bbox.center.position) == pytest.approx(expected)
    box = scene.fixture.wait_until(lambda: markers)[0].markers[1]
    assert (box.header.frame_id, box.pose) == ("map", result.detections[0].bbox.center)


@needs_tf
def test_camera_without_depth_places_objects_on_the_ground(start):
    scene, _, static = start_scene_with_tf(start, target_frame="map", ground_height=12.0)
    pose = RigidTransform((0, 0, 10), FORWARD_QUATERNION)
    scene.publish_transform(static, ("map", "optical"), pose)
    scene.wait_for_warning("not above ground_height")
    assert scene.fixture.set_parameters(ground_height=4) is None
    distance = 6 / scene.bottom_right[1]
    for _ in range(2):
        position = read_vector(scene.request_result().results[0].pose.pose.position)
        assert position == pytest.approx([distance, -distance * scene.center[0], 4])
        assert scene.fixture.change_state("deactivate")
        assert scene.fixture.change_state("activate")
