"""Reads and edits a serialized ONNX model, because a robot does not have the `onnx` package.

The constants are field numbers of onnx.proto, and the encoding is protobuf's wire format.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MODEL_GRAPH = 7
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_VALUE_INFO = 1, 5, 11, 12, 13
NODE_INPUT, NODE_OUTPUT, NODE_OP_TYPE, NODE_ATTRIBUTE = 1, 2, 4, 5
ATTRIBUTE_NAME, ATTRIBUTE_INTEGER, ATTRIBUTE_TYPE = 1, 3, 20
TENSOR_DIMS, TENSOR_DATA_TYPE, TENSOR_NAME, TENSOR_EXTERNAL_DATA = 1, 2, 8, 13
VALUE_NAME, VALUE_TYPE = 1, 2
TYPE_TENSOR, TENSOR_TYPE_ELEMENT, TENSOR_TYPE_SHAPE, SHAPE_DIM = 1, 1, 2, 1
DIM_VALUE, DIM_PARAM = 1, 2
ATTRIBUTE_TYPE_INT, DATA_TYPE_INT32 = 2, 6  # enum values
VARINT, LENGTH_DELIMITED = 0, 2
FIXED_LENGTHS = {1: 8, 5: 4}  # bytes, by wire type


class Initializer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    data_type: int  # a value of TensorProto.DataType
    is_external: bool  # its values are in another file

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)


class _Field(NamedTuple):
    number: int
    payload: memoryview
    encoded: memoryview  # with its tag and length


def list_initializers(model: bytes) -> list[Initializer]:
    """Raises ValueError if `model` is not a protobuf message."""
    return [
        Initializer(
            name=b"".join(_find_payloads(tensor, TENSOR_NAME)).decode(errors="replace"),
            shape=tuple(_read_integers(tensor, TENSOR_DIMS)),
            data_type=next(_read_integers(tensor, TENSOR_DATA_TYPE), 0),
            is_external=bool(_find_payloads(tensor, TENSOR_EXTERNAL_DATA)),
        )
        for graph in _find_payloads(memoryview(model), MODEL_GRAPH)
        for tensor in _find_payloads(graph, GRAPH_INITIALIZER)
    ]


def set_input_shape(model: bytes, input_name: str, shape: Sequence[int | str]) -> bytes:
    """Declare another shape for an input, and remove the shapes that were inferred from it."""
    dimensions = b"".join(
        _encode_message(
            SHAPE_DIM,
            _encode_message(DIM_PARAM, side.encode())
            if isinstance(side, str)
            else _encode_integer(DIM_VALUE, side),
        )
        for side in shape
    )

    def replace_shape(value: memoryview, encoded_shape: bytes) -> bytes:
        return _edit_nested(
            value,
            (VALUE_TYPE, TYPE_TENSOR),
            lambda tensor_type: _remove_field(tensor_type, TENSOR_TYPE_SHAPE) + encoded_shape,
        )

    def edit_input(value: memoryview) -> bytes:
        if _find_payloads(value, VALUE_NAME) != [input_name.encode()]:
            return bytes(value)
        return replace_shape(value, _encode_message(TENSOR_TYPE_SHAPE, dimensions))

    def edit_graph(graph: memoryview) -> bytes:
        edited = _remove_field(graph, GRAPH_VALUE_INFO)
        edited = _edit_nested(memoryview(edited), (GRAPH_INPUT,), edit_input)
        return _edit_nested(memoryview(edited), (GRAPH_OUTPUT,), lambda v: replace_shape(v, b""))

    return _edit_nested(memoryview(model), (MODEL_GRAPH,), edit_graph)


def replace_output_with_argmax(model: bytes, output_name: str, argmax_name: str) -> bytes:
    """Replace an output of shape (batch, rows, columns) by its int32 argmax, (batch, rows)."""
    int64_name = f"{argmax_name}_int64"
    tensor_type = _encode_integer(TENSOR_TYPE_ELEMENT, DATA_TYPE_INT32)
    additions = (
        _encode_node("ArgMax", output_name, int64_name, axis=2, keepdims=0)
        + _encode_node("Cast", int64_name, argmax_name, to=DATA_TYPE_INT32)
        + _encode_message(
            GRAPH_OUTPUT,
            _encode_message(VALUE_NAME, argmax_name.encode())
            + _encode_message(VALUE_TYPE, _encode_message(TYPE_TENSOR, tensor_type)),
        )
    )

    def edit_graph(graph: memoryview) -> bytes:
        kept = (
            field.encoded
            for field in _iter_fields(graph)
            if field.number != GRAPH_OUTPUT
            or _find_payloads(field.payload, VALUE_NAME) != [output_name.encode()]
        )
        return b"".join(kept) + additions

    return _edit_nested(memoryview(model), (MODEL_GRAPH,), edit_graph)


def _edit_nested(
    message: memoryview, path: Sequence[int], edit: Callable[[memoryview], bytes]
) -> bytes:
    """Apply `edit` to every submessage that the field numbers in `path` lead to."""
    if not path:
        return edit(message)
    return b"".join(
        _encode_message(field.number, _edit_nested(field.payload, path[1:], edit))
        if field.number == path[0]
        else field.encoded
        for field in _iter_fields(message)
    )


def _remove_field(message: memoryview, number: int) -> bytes:
    return b"".join(field.encoded for field in _iter_fields(message) if field.number != number)


def _find_payloads(message: memoryview, number: int) -> list[memoryview]:
    return [field.payload for field in _iter_fields(message) if field.number == number]


def _read_integers(message: memoryview, number: int) -> Iterator[int]:
    """Read a repeated integer field, packed or not."""
    for payload in _find_payloads(message, number):
        offset = 0
        while offset < len(payload):
            value, offset = _read_varint(payload, offset)
            yield value


def _iter_fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    while (start := end) < len(message):
        tag, payload_start = _read_varint(message, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            end = _read_varint(message, payload_start)[1]
        elif wire_type == LENGTH_DELIMITED:
            length, payload_start = _read_varint(message, payload_start)
            end = payload_start + length
        elif wire_type in FIXED_LENGTHS:
            end = payload_start + FIXED_LENGTHS[wire_type]
        else:
            raise ValueError(f"field {number} has the unknown wire type {wire_type}")
        if end > len(message):
            raise ValueError(f"field {number} is truncated")
        yield _Field(number, message[payload_start:end], message[start:end])


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the value, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError(f"the integer at offset {offset} is truncated")


def _encode_varint(value: int) -> bytes:
    high, low = divmod(value, 0x80)
    return bytes([low | 0x80]) + _encode_varint(high) if high else bytes([low])


def _encode_integer(number: int, value: int) -> bytes:
    return _encode_varint(number << 3 | VARINT) + _encode_varint(value)


def _encode_node(op_type: str, input_name: str, output_name: str, **attributes: int) -> bytes:
    strings = {NODE_INPUT: input_name, NODE_OUTPUT: output_name, NODE_OP_TYPE: op_type}
    fields = [_encode_message(number, text.encode()) for number, text in strings.items()]
    fields += [
        _encode_message(
            NODE_ATTRIBUTE,
            _encode_message(ATTRIBUTE_NAME, name.encode())
            + _encode_integer(ATTRIBUTE_INTEGER, value)
            + _encode_integer(ATTRIBUTE_TYPE, ATTRIBUTE_TYPE_INT),
        )
        for name, value in attributes.items()
    ]
    return _encode_message(GRAPH_NODE, b"".join(fields))


def _encode_message(number: int, payload: bytes) -> bytes:
    return _encode_varint(number << 3 | LENGTH_DELIMITED) + _encode_varint(len(payload)) + payload
