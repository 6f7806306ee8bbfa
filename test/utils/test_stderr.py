import os
from types import SimpleNamespace

import cv2
import numpy as np
from support import load_image

from kd_vision.runtime.compressed_image import JPEG_END, decode_compressed
from kd_vision.utils.stderr import suppress_stderr


def test_decoder_warnings_are_suppressed_and_other_log_lines_are_not(capfd, ros):
    content = cv2.imencode(".jpg", load_image("coffee"))[1].tobytes()[:9000] + JPEG_END
    capfd.readouterr()
    with suppress_stderr:  # as during another thread's decode
        decode_compressed(SimpleNamespace(format="jpeg", data=content))
        os.write(2, b"from Python\n")
        ros.get_logger().warning("from ROS")
    first, second = capfd.readouterr().err.splitlines()
    assert first == "from Python"
    assert second.endswith("from ROS")
    cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    assert "Corrupt JPEG" in capfd.readouterr().err
