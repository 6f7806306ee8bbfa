"""Applies a Fast DDS profile with buffers for large frames, unless the user configured DDS."""

import os
from pathlib import Path

from kd_vision.utils.paths import get_bundled_directory

PROFILE = "receive_frames.xml"
# Fast DDS 2 and 3
PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")


def apply_default_dds_profile() -> None:
    """Call before `rclpy.init`. Other middlewares ignore the profile."""
    prefixes = ("FASTRTPS_", "FASTDDS_", "ROS_DISCOVERY_SERVER")
    is_user_configured = (
        any(value for name, value in os.environ.items() if name.startswith(prefixes))
        or any(Path().glob("DEFAULT_FAST*_PROFILES.xml"))
        or os.environ.get("ROS_LOCALHOST_ONLY") == "1"  # a custom transport would bypass it
    )
    if not is_user_configured:
        profile = str(get_bundled_directory("config") / PROFILE)
        os.environ.update(dict.fromkeys(PROFILE_VARIABLES, profile))
