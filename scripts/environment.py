"""Creates `.venv`: kd_vision, and ROS 2 from wheels if none is sourced. Standard library only."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import vision_msgs_build

SCRIPTS = Path(__file__).resolve().parent
ROOT = SCRIPTS.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMPS = VENV / "kd_vision"  # a file per installed extra
BASE_PYTHON = os.path.realpath(sys.executable)  # outside any active virtual environment
WHEELS = SCRIPTS / "ros-wheels.txt"
# The newest for which the ROS wheels and ONNX Runtime are built.
NEWEST_PYTHON = (ROOT / ".python-version").read_text().strip()
BUILD_TOOLS = [
    "catkin_pkg",
    "cmake<4",
    "empy",
    "lark-parser",
    "ninja",
    "numpy",
    "PyYAML",
    "setuptools",
]
# In a .pth file, so that it holds in any shell, with or without `activate`.
AMENT_HOOK = (
    "import os, sys; os.environ['AMENT_PREFIX_PATH'] = os.pathsep.join(dict.fromkeys(filter("
    "None, [*os.environ.get('AMENT_PREFIX_PATH', '').split(os.pathsep), sys.prefix])))\n"
)


def compute_digest(*parts: object) -> str:
    texts = (part.read_text() if isinstance(part, Path) else str(part) for part in parts)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def read_stamp(name: str) -> str | None:
    return (STAMPS / name).read_text() if (STAMPS / name).is_file() else None


def install_packages(*arguments: str | Path) -> None:
    # Where Python may not write bytecode itself, every start would compile every module again.
    options: list[str | Path] = ["--quiet", "--compile-bytecode", "--python", PYTHON]
    command = [VENV / "bin" / "uv", "pip", "install", *options, *arguments]
    subprocess.run(command, check=True, cwd=ROOT)


def get_numpy_requirement(distro: str) -> str:
    """The NumPy that the sourced ROS was built for, as a requirement."""
    probe = "import rclpy, vision_msgs, numpy; print(numpy.__version__)"
    result = subprocess.run([BASE_PYTHON, "-c", probe], capture_output=True, text=True)
    if result.returncode:
        sys.exit(
            f"ROS 2 {distro} is sourced, but {BASE_PYTHON} says: {result.stderr.splitlines()[-1]}. "
            f"Use ROS's own Python, and install ros-{distro}-vision-msgs."
        )
    return f"numpy=={result.stdout.split('.')[0]}.*"


def check_wheels_can_work() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("ROS 2 wheels exist only for x86-64 Linux: install ROS 2, and source it first.")
    if not shutil.which("c++") or not Path(sysconfig.get_path("include"), "Python.h").is_file():
        sys.exit("Building vision_msgs needs a compiler: sudo apt install g++ python3-dev")


def create_environment(distro: str | None, version: str) -> None:
    if not distro:
        check_wheels_can_work()
    print(f"Setting up {VENV} with ROS 2 {distro or 'Jazzy, from wheels'}", flush=True)
    # A .venv that this script did not create is extended, and never cleared.
    is_owned = read_stamp("made") is not None or not VENV.exists()
    options = ["--clear"] if is_owned else []
    if distro:
        options.append("--system-site-packages")
    subprocess.run([BASE_PYTHON, "-m", "venv", *options, VENV], check=True)
    STAMPS.mkdir(exist_ok=True)
    if is_owned:
        (STAMPS / "made").touch()
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "uv"], check=True)
    if not distro:
        install_packages(*BUILD_TOOLS)
        install_packages("--no-deps", "--require-hashes", "--requirement", WHEELS)
        packages = VENV / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
        (packages / "kd_vision_ament.pth").write_text(AMENT_HOOK)
        print("Building vision_msgs, which takes about a minute", flush=True)
        vision_msgs_build.build(VENV)
    (STAMPS / "base").write_text(version)


def restart_if_python_is_too_new() -> None:
    if sys.version_info[:2] <= tuple(map(int, NEWEST_PYTHON.split("."))):
        return
    older = shutil.which(f"python{NEWEST_PYTHON}")
    if not older:
        sys.exit(
            f"The ROS 2 wheels and ONNX Runtime have no build for Python "
            f"{sysconfig.get_python_version()}: put python{NEWEST_PYTHON} on the PATH, "
            f"as `uv python install {NEWEST_PYTHON}` does."
        )
    os.execv(older, [older, *sys.argv])


def main(extras: list[str]) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - this runs on whatever `python3` is
        sys.exit("kd_vision needs Python 3.10 or later.")
    distro = os.environ.get("ROS_DISTRO")
    if not distro:
        restart_if_python_is_too_new()
    base = compute_digest(str(ROOT), sys.version, distro, WHEELS, Path(vision_msgs_build.__file__))
    if read_stamp("base") != base or not PYTHON.exists():
        create_environment(distro, base)
    version = compute_digest(base, ROOT / "setup.py")
    # A user who replaced onnxruntime by onnxruntime-gpu keeps it.
    runtime = "gpu" if any(VENV.glob("lib/*/site-packages/onnxruntime_gpu-*")) else "cpu"
    requested = [runtime, *extras]
    if any(read_stamp(extra) != version for extra in requested):
        print(f"Installing kd_vision[{','.join(requested)}]", flush=True)
        install_packages(
            "--editable",
            f".[{','.join(requested)}]",
            *([get_numpy_requirement(distro)] if distro else []),
        )
        for extra in requested:
            (STAMPS / extra).write_text(version)


if __name__ == "__main__":
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a demo and a test run may start together
        try:
            main(sys.argv[1:])
        except subprocess.CalledProcessError as error:
            sys.exit(f"Setting up {VENV} failed at: {' '.join(map(str, error.cmd))}")
