"""A fast object detector for robots: a ROS 2 node, and a trainer that needs no labels."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kd_vision.runtime.detections import Detections
    from kd_vision.runtime.detector import Detector
    from kd_vision.utils.errors import UserError

__version__ = "0.1.0"
__all__ = ["Detections", "Detector", "UserError"]

# These libraries read their settings on import, so set them before any kd_vision module runs.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# The hub client calls `poll`, which raises for a timeout above 2**31 milliseconds.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), 2**31 // 1000))

_MODULES = {
    "Detections": "runtime.detections",
    "Detector": "runtime.detector",
    "UserError": "utils.errors",
}


def __getattr__(name: str) -> Any:
    """Import lazily, so that a command can report a missing library in one line."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"kd_vision.{_MODULES[name]}"), name)
