"""Static INT8 quantization of selected model parts, in QDQ format."""

import logging
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnxruntime import quantization

from kd_vision.compression.quantization.calibration import (
    OPERATORS,
    Calibration,
    CalibrationReader,
    RangeRule,
)
from kd_vision.runtime.model_file import INPUT
from kd_vision.student.backbone import PIXEL_SCALE, PIXEL_ZERO_POINT

ModelPart = Literal["attention", "backbone"]

# The exporter names a node by its module path. Nodes that match neither pattern stay in float: the
# softmax, the states with their matrix and MLP, the routers' MLP, and box decoding.
PART_PATTERNS: dict[ModelPart, re.Pattern[str]] = {
    "attention": re.compile(r".*/mixer/(.*/Conv|MatMul_2)"),
    "backbone": re.compile(
        r"/net/(backbone|head_tower|bottom_up|refine)(_\d)?/.*"
        r"|/net/neck\.\d/(?!mixer|router).*"
        r"|.*/router/(GlobalAveragePool|Mul)"
        r"|/net/(classifier|regressor)(_\d)?/Gemm"
    ),
}


def quantize(
    calibration: Calibration,
    parts: Collection[ModelPart],
    rule: RangeRule = "average",
    *,
    tensorrt: bool = False,
) -> onnx.ModelProto:
    """Quantize `parts` of the calibrated graph, with activation ranges by `rule`."""
    graph, ranges = calibration.graph, calibration.compute_ranges(rule)
    nodes = [
        node.name
        for node in graph.graph.node
        if node.op_type in OPERATORS
        and any(PART_PATTERNS[part].fullmatch(node.name) for part in parts)
    ]
    options: dict[str, Any] = {
        # Logits and box offsets need more than 256 levels.
        "OpTypesToExcludeOutputQuantization": ["Gemm"],
        "ActivationSymmetric": tensorrt,
        "QuantizeBias": not tensorrt,
    }
    pixels = next(node.input[0] for node in graph.graph.node if node.op_type == "Conv")
    reads_bytes = "backbone" in parts and not tensorrt
    logging.disable(logging.WARNING)  # the quantizer logs to the root logger
    try:
        with tempfile.TemporaryDirectory() as directory:
            source, result = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
            onnx.save(graph, source)
            overrides = {name: {"rmin": low, "rmax": high} for name, (low, high) in ranges.items()}
            if reads_bytes:
                overrides[pixels] = {
                    "scale": np.float32(PIXEL_SCALE),
                    "zero_point": np.uint8(PIXEL_ZERO_POINT),
                }
            options["TensorQuantOverrides"] = {
                name: [{key: np.array(value) for key, value in override.items()}]
                for name, override in overrides.items()
            }
            quantization.quantize_static(
                source,
                result,
                # required, though the overrides replace its ranges
                CalibrationReader([calibration.example_input]),
                quant_format=quantization.QuantFormat.QDQ,
                op_types_to_quantize=OPERATORS,
                nodes_to_quantize=nodes,
                per_channel=True,
                # Without VNNI, x86 sums pairs of products in 16 bits. 7-bit weights cannot saturate
                # that.
                reduce_range=not tensorrt,
                activation_type=quantization.QuantType["QInt8" if tensorrt else "QUInt8"],
                weight_type=quantization.QuantType.QInt8,
                extra_options=options,
            )
            quantized = onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)
    if reads_bytes:
        _feed_bytes(quantized.graph, pixels)
    # Remove the unused bounds of fused activations, for which other tools would warn.
    consumed = {name for node in quantized.graph.node for name in node.input}
    for node in [n for n in quantized.graph.node if n.op_type == "Constant"]:
        if node.output[0] not in consumed:
            quantized.graph.node.remove(node)
    del quantized.graph.value_info[:]
    return quantized


def _feed_bytes(graph: onnx.GraphProto, pixels: str) -> None:
    """Remove the input's dequantize-quantize round trip, which is an identity on uint8."""
    producers = {output: node for node in graph.node for output in node.output}
    requantize = next(node for node in graph.node if pixels in node.input)
    transpose = producers[pixels]
    unused, name = [requantize], transpose.input[0]
    while name != INPUT:
        unused.append(producers[name])
        name = producers[name].input[0]
    transpose.input[0], transpose.output[0] = INPUT, requantize.output[0]
    for node in unused:
        graph.node.remove(node)
