"""Runs a third-party graph on a blank frame, since declared shapes are often symbolic or absent."""

import ast
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kd_vision.runtime.adapters.serialized_graph import Initializer, list_initializers
from kd_vision.runtime.preprocessing import SIZE_RANGE
from kd_vision.runtime.providers import Backend, open_session
from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError, get_first_line
from kd_vision.utils.stderr import suppress_stderr

DEFAULT_SIDE = 640  # of a dynamic input whose metadata has no `imgsz`
TARGET_SIZE_INPUT = "orig_target_sizes"  # RT-DETR's and D-FINE's second input
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
PRECISIONS = {1: "FP32", 2: "quantized", 3: "quantized", 10: "FP16"}  # by TensorProto.DataType


@dataclass(frozen=True)
class ImageInput:
    """A float input of shape (1, 3, height, width)."""

    name: str
    dtype: type[np.generic]
    size: tuple[int, int]  # width and height: the fixed ones, or the default of a dynamic input
    is_dynamic: bool
    takes_target_size: bool

    def create_feeds(self, tensor: Array) -> dict[str, Array]:
        if not self.takes_target_size:
            return {self.name: tensor}
        return {self.name: tensor, TARGET_SIZE_INPUT: np.array([tensor.shape[:1:-1]], np.int64)}


@dataclass(frozen=True)
class GraphProbe:
    content: bytes
    metadata: dict[str, str]
    initializers: list[Initializer]
    image_input: ImageInput
    outputs: dict[str, Array]  # for a blank frame, without the batch axis
    signature: str  # the inputs and outputs with their shapes

    @property
    def parameter_count(self) -> int:
        return sum(initializer.element_count for initializer in self.initializers)

    @property
    def precision(self) -> str:
        """The type that most weights are stored in."""
        counts = Counter[str]()
        for initializer in self.initializers:
            counts[PRECISIONS.get(initializer.data_type, "FP32")] += initializer.element_count
        return max(counts, key=counts.__getitem__, default="FP32")


def probe_graph(content: bytes, size: tuple[int, int] | None = None) -> GraphProbe:
    """`size` overrides the default width and height of a dynamic input."""
    session = open_session(content, Backend("cpu", None), {}, "")
    metadata = dict(session.get_modelmeta().custom_metadata_map)
    inputs = f"inputs {_format_tensors(session.get_inputs())}"
    signature = f"{inputs}; outputs {_format_tensors(session.get_outputs())}"
    image_input = _find_image_input(session.get_inputs(), metadata)
    if not image_input:
        raise UserError(f"it has no single float input of shape 1x3xHxW, but {signature}")
    width, height = size or image_input.size
    feeds = image_input.create_feeds(np.zeros((1, 3, height, width), image_input.dtype))
    try:
        with suppress_stderr:  # ONNX Runtime also logs the error that it raises
            arrays = session.run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise UserError(
            f"it has {signature}, and fails at {width}x{height}: {get_first_line(error)}"
        ) from error
    if not all(isinstance(a, np.ndarray) and a.shape[:1] == (1,) for a in arrays):
        raise UserError(f"its outputs are not tensors with a batch axis: it has {signature}")
    outputs = {node.name: a[0] for node, a in zip(session.get_outputs(), arrays, strict=True)}
    shapes = ", ".join(f"{name} {_format_shape((1, *a.shape))}" for name, a in outputs.items())
    signature = f"{inputs}; outputs {shapes}"
    return GraphProbe(
        content, metadata, list_initializers(content), image_input, outputs, signature
    )


def parse_literal(text: str) -> Any:
    """Parse metadata that was written with `str`. Return None if it is not a Python literal."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _find_image_input(nodes: Sequence[Any], metadata: dict[str, str]) -> ImageInput | None:
    images = [node for node in nodes if node.name != TARGET_SIZE_INPUT]
    if len(images) != 1 or images[0].type not in INPUT_DTYPES or len(images[0].shape) != 4:
        return None
    (node,) = images
    batch, channels, height, width = (side if isinstance(side, int) else 0 for side in node.shape)
    is_dynamic = not (height and width)
    if is_dynamic:
        match parse_literal(metadata.get("imgsz", "")):
            case [int(default_height), int(default_width)]:
                height, width = height or default_height, width or default_width
            case _:
                height, width = height or DEFAULT_SIDE, width or DEFAULT_SIDE
    has_valid_sides = all(0 < side <= SIZE_RANGE[1] for side in (height, width))
    if batch > 1 or channels not in (0, 3) or not has_valid_sides:
        return None
    dtype = INPUT_DTYPES[node.type]
    return ImageInput(node.name, dtype, (width, height), is_dynamic, len(nodes) > 1)


def _format_tensors(nodes: Sequence[Any]) -> str:
    return ", ".join(
        f"{node.name} {_format_shape(node.shape)} ({node.type.removeprefix('tensor').strip('()')})"
        for node in nodes
    )


def _format_shape(shape: Sequence[Any]) -> str:
    return "x".join(str(side) if isinstance(side, int) else "?" for side in shape) or "?"
