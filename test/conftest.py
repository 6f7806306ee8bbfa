import fcntl
import os
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import run_expecting_success, write_shapes

import kd_vision  # noqa: F401  its settings must come before any test imports timm or transformers

os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# A robot has no trainer, and `colcon test` there tests what runs on it.
HAS_TRAINER = bool(find_spec("torch") and find_spec("timm"))
ROBOT_TESTS = (
    "test_node",
    "test_latency_budget",
    "test_depth",
    "test_image_decoding",
    "test_tracking",
    "test_camera_model",
    "test_ground_plane",
)
collect_ignore = [
    path
    for path in Path(__file__).parent.rglob("test_*.py")
    if not HAS_TRAINER and not path.name.startswith(ROBOT_TESTS)
]


@pytest.fixture(scope="session", autouse=True)
def isolated_teacher_cache(tmp_path_factory):
    """Teacher outputs go to a temporary directory. Downloaded models stay in the user's cache."""
    default_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("HF_HOME", f"{default_cache}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def source_log(caplog):
    """Captures the accounts of the sources that the test reads."""
    caplog.set_level("INFO", "kd_vision.sources")
    return caplog


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all of the session's worker processes share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


def create_once(path, create_text):
    """Return the text at `path`. Only the first worker that needs it calls `create_text`."""
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not path.stat().st_size:
            file.write(create_text())
        file.seek(0)
        return file.read()


@pytest.fixture(scope="session")
def shapes(shared_directory):
    """Labelled COCO sets of discs and bars, which no teacher and no bundled weights detect."""

    def write_split(name, count, seed):
        directory = shared_directory / "shapes" / name
        marker = shared_directory / f"shapes-{name}.txt"
        return Path(create_once(marker, lambda: str(write_shapes(directory, count, seed))))

    return write_split("train", 64, seed=0), write_split("val", 24, seed=1)


@pytest.fixture(scope="session")
def shapes_arguments(shapes):
    train, val = shapes
    return [
        *("train", "--data", train, "--val", val, "--size", 128, "--epochs", 24),
        *("--batch-size", 8, "--teacher", "none", "--calibration-images", 16),
        *("--init", "shipped-dense"),  # so that the run goes through every compression step
        *("--int8-loss", 5),  # on 64 tiny images, a point either way is noise
    ]


@pytest.fixture(scope="session")
def shapes_run(shapes_arguments, shared_directory):
    """A finished run's directory, and the command's standard output."""
    if not HAS_TRAINER:
        pytest.skip("needs the `train` extra")
    directory = shared_directory / "shapes_run"
    train = partial(run_expecting_success, *shapes_arguments, "--output", directory)
    return directory, create_once(shared_directory / "shapes_run.txt", train)


@pytest.fixture
def student():
    """A dense network with random weights everywhere, so that every part affects the output."""
    import torch

    from kd_vision.student.architecture import Architecture
    from kd_vision.student.network import Student

    torch.manual_seed(0)
    network = Student(Architecture(), ["a", "b", "c"], pretrained=False)
    network.set_input_sizes([128])
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        for _ in range(30):
            network(torch.randn(2, 3, 64, 64))  # converges the batch norm statistics
    return network.eval()


@pytest.fixture(scope="session")
def ros():
    """A node of the tests' own, in a DDS domain that stays on this host."""
    from kd_vision.ros.detector_client import create_client_node, restrict_discovery_to_localhost

    restrict_discovery_to_localhost()
    with create_client_node() as node:
        yield node


@pytest.fixture
def start(ros, tmp_path):
    """Starts a detector node with these ROS arguments, for the rest of the test."""
    from node_fixture import NodeFixture

    with ExitStack() as stack:
        yield lambda *arguments, **parameters: NodeFixture(
            stack, ros, tmp_path, arguments, parameters
        )
