import re
from pathlib import Path

from setuptools import find_packages, setup

NAME = "kd_vision"
ROOT = Path(__file__).resolve().parent
# NumPy has no upper bound and OpenCV comes only with an extra, so that a robot keeps its own.
OPENCV = "opencv-python-headless>=4.5"


def list_files(directory: str) -> list[str]:
    return sorted(
        f"{directory}/{path.name}" for path in (ROOT / directory).iterdir() if path.is_file()
    )


setup(
    name=NAME,
    version=re.findall(r'__version__ = "(.+)"', (ROOT / NAME / "__init__.py").read_text())[0],
    description="A fast object detector for ROS 2, and a trainer that needs no labels",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={NAME: ["py.typed", "evaluation/report.html"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        *(
            (f"share/{NAME}/{name}", list_files(name))
            for name in ("config", "launch", "models", "pictures")
        ),
        (f"lib/{NAME}", list_files("scripts/commands")),
    ],
    entry_points={"console_scripts": [f"{NAME} = {NAME}.cli.main:run_console_script"]},
    install_requires=[
        "numpy>=1.21",
        "PyYAML>=5.4",
        "faster-coco-eval>=1.6",
        "mcap>=1.2",
        "rosbags>=0.11",
        "zstandard>=0.20",
    ],
    extras_require={
        "cpu": ["onnxruntime>=1.20", OPENCV],
        "gpu": ["onnxruntime-gpu>=1.20", OPENCV],
        "train": [
            "filelock>=3.13",
            "jinja2>=3",
            "matplotlib>=3.6",
            "onnx>=1.16",
            "pillow>=10",
            "pydantic>=2.6",
            "safetensors>=0.4",
            "tensorboard>=2.16",
            "timm>=1.0.15",
            "torch>=2.9,<2.17",  # export_graph uses the deprecated tracing exporter
            "tqdm>=4.66",
            "transformers>=5,<6",
        ],
        "test": [
            *("colcon-bash", "colcon-core", "colcon-ros"),
            *("hypothesis", "pycocotools", "pytest", "pytest-timeout", "pytest-xdist"),
        ],
        "lint": ["import-linter", "mypy~=2.5.0", "ruff~=0.17.8", "types-PyYAML", "types-tqdm"],
    },
)
