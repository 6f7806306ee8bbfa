"""Exports a student as an ONNX graph with a uint8 image input."""

import copy
import io
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from kd_vision.runtime.model_file import INPUT, OUTPUTS, ModelInfo, embed_checksum
from kd_vision.student.backbone import get_early_layers, normalize_frames
from kd_vision.student.fusion import fuse_batch_norms
from kd_vision.student.network import Student
from kd_vision.student.weights import replace_tensor
from kd_vision.utils.atomic import write_atomically

OPSETS = {torch.float32: 17, torch.float16: 19}  # INT8 in a float16 graph needs opset 19


class _ConstantSeries(nn.Module):
    """Replaces a state matrix by its precomputed power series."""

    def __init__(self, series: Tensor) -> None:
        super().__init__()
        self.series = nn.Parameter(series)

    def forward(self) -> Tensor:
        return self.series


class _ExportedStudent(nn.Module):
    """Wraps the student in the model file's input and output signature."""

    @torch.no_grad()
    def __init__(self, student: Student, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.net = copy.deepcopy(student).cpu().eval()
        fuse_batch_norms(self.net)
        stem = get_early_layers(self.net.backbone)[0]
        replace_tensor(stem, "weight", functional.pad(stem.weight, (0, 0, 0, 0, 0, 1)))
        # Box regression and the state recurrence are float32 in every file.
        float32_names = [
            "regressor",
            *(f"neck.{i}.mixer.norm" for i in range(len(student.levels))),
        ]
        kept = {name: copy.deepcopy(self.net.get_submodule(name)) for name in float32_names}
        for index, level in enumerate(self.net.levels):
            kept[f"neck.{index}.mixer.state_matrix"] = _ConstantSeries(level.mixer.state_matrix())
        self.net.to(dtype)
        for name, module in kept.items():
            self.net.set_submodule(name, module)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction = self.net(normalize_frames(image, self.dtype))
        logits = prediction.logits
        if self.dtype != torch.float32:  # a no-op cast would still copy the tensor
            logits = logits.float()
        return prediction.boxes, logits.amax(-1).sigmoid(), logits


def export_graph(student: Student, dtype: torch.dtype = torch.float32) -> onnx.ModelProto:
    """Export a graph with dynamic height and width. It selects routers by the long side."""
    axes = {INPUT: {1: "height", 2: "width"}} | {name: {1: "cells"} for name in OUTPUTS}
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # `verify_graph` checks what the tracer warns about
        torch.onnx.export(
            _ExportedStudent(student, dtype).eval(),
            (torch.zeros(1, 64, 96, 4, dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_axes=axes,
            opset_version=OPSETS[dtype],
            # The torch.export-based exporter gives an equally fast file, but takes 15 times as long
            # with dynamic shapes, and a run exports three or four graphs.
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def write_model(graph: onnx.ModelProto, info: ModelInfo, path: Path) -> None:
    # Declare only the standard domain and the lowest IR version, for older runtimes.
    del graph.opset_import[1:]
    graph.ir_version = onnx.helper.find_min_ir_version_for(graph.opset_import)
    onnx.helper.set_model_props(graph, info.to_metadata())
    onnx.checker.check_model(graph)
    write_atomically(path, embed_checksum(graph.SerializeToString()))
