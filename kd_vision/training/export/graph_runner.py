"""Runs an in-memory ONNX graph through a real model file and the real runtime."""

import tempfile
from pathlib import Path

import onnx

from kd_vision.compression.export import write_model
from kd_vision.evaluation.evaluator import SCORING_THRESHOLD
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.model_file import CPU_FILE, ModelInfo


def load_graph_detector(
    graph: onnx.ModelProto, info: ModelInfo, threads: int | None = None
) -> Detector:
    """Return a CPU detector that reports boxes down to SCORING_THRESHOLD."""
    with tempfile.TemporaryDirectory() as directory:
        write_model(graph, info, path := Path(directory, CPU_FILE))
        return Detector(path, score=SCORING_THRESHOLD, threads=threads, provider="cpu")
