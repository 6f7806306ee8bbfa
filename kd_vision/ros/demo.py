"""Sends frames through a real node, and times the round trip."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kd_vision.ros.detector_client import (
    DetectorClient,
    create_client_node,
    restrict_discovery_to_localhost,
    start_node_process,
)
from kd_vision.ros.messages import create_image_message, read_detections
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.detector import Detector
from kd_vision.utils.array_types import Image


@contextmanager
def start_remote_detector(
    reference: Detector,
) -> Iterator[Callable[[Image], tuple[Detections, float]]]:
    """Start a node configured as `reference`, and yield a function that sends it a frame.

    The function returns the detections and the round-trip time in seconds.
    """
    restrict_discovery_to_localhost()
    namespace = f"/demo_{os.getpid()}"
    parameters = {
        "model": str(reference.model.path),
        "class_names": reference.model.requested_names or [""],
        # A third-party model's own size need not be a multiple of 32, which the parameter must be.
        "size": 0 if reference.size == reference.model.info.size else reference.size,
        "score_threshold": reference.score,
        "provider": reference.backend.provider,
        "threads": reference.backend.threads or 0,
    }
    arguments = ["-r", f"__ns:={namespace}"]
    for name, value in parameters.items():
        arguments += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]  # JSON is YAML
    with start_node_process(arguments) as process, create_client_node() as node:
        client = DetectorClient(node, process, (f"{namespace}/image", f"{namespace}/detections"))

        def request_detections(image: Image) -> tuple[Detections, float]:
            message, start = create_image_message(image), time.perf_counter()
            response = client.request_detections(message)
            seconds = time.perf_counter() - start
            return read_detections(response, reference.classes), seconds

        yield request_detections
