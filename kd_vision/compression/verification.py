"""Verifies an exported graph against its torch network."""

import numpy as np
import onnx
import torch

from kd_vision.runtime.model_file import INPUT, OUTPUTS
from kd_vision.runtime.providers import Backend, open_session
from kd_vision.student.backbone import normalize_model_input
from kd_vision.student.network import Student
from kd_vision.utils.array_types import Array

# Maximum mean error on the top-scoring anchors: of boxes relative to their size, and of logits.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05}
COMPARED_ANCHORS = 50


class ExportError(RuntimeError):
    """A graph's outputs differ from its network's."""


@torch.no_grad()
def verify_graph(
    graph: onnx.ModelProto, student: Student, tensor: Array, dtype: torch.dtype
) -> None:
    """`tensor` is an input of the graph; `student` is on the CPU, in evaluation mode."""
    shape = {"height": tensor.shape[1], "width": tensor.shape[2]}
    session = open_session(graph.SerializeToString(), Backend("cpu", 2), shape, "")
    boxes, _, logits = (output[0] for output in session.run(OUTPUTS, {INPUT: tensor}))
    expected = student(normalize_model_input(tensor))
    true_boxes, true_logits = expected.boxes[0].numpy(), expected.logits[0].numpy()
    anchors = true_logits.max(1).argsort()[-COMPARED_ANCHORS:]
    extents = np.abs(true_boxes[:, 2:] - true_boxes[:, :2]).max(1, keepdims=True) + 1
    errors = {"boxes": (boxes - true_boxes) / extents, "logits": logits - true_logits}
    for name, error in errors.items():
        if not (mean := np.abs(error[anchors]).mean()) <= TOLERANCES[dtype]:
            raise ExportError(f"the {dtype} graph's {name} are off by {mean:.3g} at {shape}")
