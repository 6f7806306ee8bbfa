"""Runs a model at one input shape: with `run`, or on bound buffers that a CUDA graph replays."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np

from kd_vision.runtime.adapters.native import NativeAdapter
from kd_vision.runtime.adapters.serialized_graph import replace_output_with_argmax
from kd_vision.runtime.cuda import CUDA_LOCK, DEVICE_INDEX, allocate_pinned_array
from kd_vision.runtime.model_file import INPUT, OUTPUTS, ModelFile
from kd_vision.runtime.providers import (
    Backend,
    create_ort_value,
    create_uncaptured_run_options,
    open_session,
    run_session,
)
from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError, get_first_line

LOGGER = logging.getLogger(__name__)
CLASS_IDS = "class_ids"
# ONNX Runtime keeps a CUDA graph and library handles per thread until the session is destroyed.
MAX_BOUND_THREADS = 8
REPLAY_TOLERANCE = 0.01  # of an output's mean magnitude


class Session(Protocol):
    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Return outputs that the caller owns. Any thread may call it."""


class PlainSession:
    """ONNX Runtime allocates and copies the inputs and outputs in every run."""

    def __init__(
        self, open_ort_session: Callable[[], Any], output_names: Sequence[str], provider: str
    ) -> None:
        self._lock: AbstractContextManager[Any] = CUDA_LOCK if provider == "cuda" else nullcontext()
        self._output_names = output_names
        with self._lock:
            self._session = open_ort_session()

    def __del__(self) -> None:
        with self._lock:
            self._session = None

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with self._lock:
            return run_session(self._session, self._output_names, feeds)


class BoundSession:
    """Runs on buffers with fixed addresses, which the replay of a CUDA graph requires.

    The input is copied from pinned memory to the device. The outputs are small, so the last kernels
    write them directly to pinned memory.

    Args:
        example_feeds: Inputs of the only shapes and types that `run` accepts.
        device: "cuda" or "cpu".
        create_fallback: Creates the session for the threads after the first MAX_BOUND_THREADS.
    """

    def __init__(
        self,
        open_ort_session: Callable[[], Any],
        output_names: Sequence[str],
        example_feeds: Mapping[str, Array],
        device: str,
        create_fallback: Callable[[], Session],
    ) -> None:
        self._lock = CUDA_LOCK if device == "cuda" else threading.RLock()
        self._create_fallback = create_fallback
        self._fallback: Session | None = None
        self._thread_state, self._thread_count = threading.local(), 0
        with self._lock:
            self._session = open_ort_session()
            options = create_uncaptured_run_options()
            expected = run_session(self._session, output_names, example_feeds, options)
            try:
                self._bind(example_feeds, dict(zip(output_names, expected, strict=True)), device)
            except Exception as error:  # ONNX Runtime's errors have no narrower base class
                raise UserError(f"I/O binding failed: {get_first_line(error)}") from error
            self._verify_replay(example_feeds, expected)

    def __del__(self) -> None:
        with self._lock:
            vars(self).clear()  # frees the device memory

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with self._lock:
            if not self._register_thread():
                self._fallback = self._fallback or self._create_fallback()
                return self._fallback.run(feeds)
            try:
                self._copy_inputs(feeds)
                self._session.run_with_iobinding(self._binding)
            except Exception as error:  # ONNX Runtime's errors have no narrower base class
                raise UserError(f"the bound run failed: {get_first_line(error)}") from error
            return [output.copy() for output in self._outputs]

    def _bind(self, feeds: Mapping[str, Array], outputs: Mapping[str, Array], device: str) -> None:
        def allocate_like(array: Array) -> Array:
            if device == "cuda":
                return allocate_pinned_array(array.shape, array.dtype)
            return np.empty(array.shape, array.dtype)

        self._binding = self._session.io_binding()
        self._host_inputs = {name: allocate_like(tensor) for name, tensor in feeds.items()}
        self._device_inputs = {
            name: create_ort_value(tensor, device) for name, tensor in feeds.items()
        }
        for name, value in self._device_inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        self._outputs = [allocate_like(output) for output in outputs.values()]
        for name, output in zip(outputs, self._outputs, strict=True):
            self._binding.bind_output(
                name, device, DEVICE_INDEX, output.dtype.type, output.shape, output.ctypes.data
            )

    def _verify_replay(self, feeds: Mapping[str, Array], expected: Sequence[Array]) -> None:
        """A graph omits, without an error, any work that a kernel does outside its stream."""
        self.run({name: np.zeros_like(tensor) for name, tensor in feeds.items()})  # captures
        for output, reference in zip(self.run(feeds), expected, strict=True):
            if not np.abs(output - reference).mean() <= REPLAY_TOLERANCE * np.abs(reference).mean():
                raise UserError("the outputs of a replay differ from those of an ordinary run")

    def _register_thread(self) -> bool:
        """Return whether the calling thread is among the first MAX_BOUND_THREADS."""
        if not hasattr(self._thread_state, "index"):
            self._thread_state.index = self._thread_count
            self._thread_count += 1
        return bool(self._thread_state.index < MAX_BOUND_THREADS)

    def _copy_inputs(self, feeds: Mapping[str, Array]) -> None:
        for name, buffer in self._host_inputs.items():
            tensor = feeds[name]
            if (tensor.shape, tensor.dtype) != (buffer.shape, buffer.dtype):
                raise ValueError(
                    f"input {name} must be {buffer.dtype} of shape {buffer.shape}, "
                    f"not {tensor.dtype} of shape {tensor.shape}"
                )
            np.copyto(buffer, tensor)
            self._device_inputs[name].update_inplace(buffer)


def create_session(model: ModelFile, backend: Backend, input_size: tuple[int, int]) -> Session:
    """`input_size` is a width and a height."""
    width, height = input_size
    provider = backend.provider
    open_graph = partial(
        open_session,
        backend=backend,
        dimensions={"width": width, "height": height},
        key=model.checksum[:16],
    )
    if not backend.binds_buffers or not isinstance(model.adapter, NativeAdapter):
        return PlainSession(
            partial(open_graph, model.content), model.adapter.output_names, provider
        )
    # Only the best class of an anchor is used, so its logits can stay on the device.
    *kept_names, logits_name = OUTPUTS
    content = replace_output_with_argmax(model.content, logits_name, CLASS_IDS)
    names = (*kept_names, CLASS_IDS)
    create_fallback = partial(PlainSession, partial(open_graph, content), names, provider)
    open_captured = partial(open_graph, content, cuda_graph=provider == "cuda")
    noise = np.random.default_rng(0).integers(0, 256, (1, height, width, 4), np.uint8)
    try:
        return BoundSession(open_captured, names, {INPUT: noise}, provider, create_fallback)
    except UserError as error:
        reason = str(error)
    session = create_fallback()  # raises if the provider does not start at all
    LOGGER.warning("%s runs without a CUDA graph at %dx%d: %s", model.path, width, height, reason)
    return session
