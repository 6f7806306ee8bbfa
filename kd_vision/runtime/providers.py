"""Creates ONNX Runtime sessions, without a silent fallback to another provider."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from typing import Any

from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError, get_first_line
from kd_vision.utils.paths import get_cache_directory

try:
    import onnxruntime
except ModuleNotFoundError as error:
    raise UserError(
        "ONNX Runtime is not installed: pip install --no-deps onnxruntime, which keeps this NumPy, "
        "or onnxruntime-gpu for a GPU"
    ) from error

PROVIDERS = {
    "tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
CUDA_GRAPH_PROVIDER = "cuda-graph"  # "cuda" with `Backend.binds_buffers`
PROVIDER_CHOICES = ("auto", *PROVIDERS, CUDA_GRAPH_PROVIDER)
MAX_THREADS = 256
# Below this input size, a second thread doubles the CPU time and barely reduces the latency.
TWO_THREAD_PIXELS = 150_000
# cuDNN's FP16 tensor core kernels are channels-last.
CUDA_GRAPH_OPTIONS = {"enable_cuda_graph": "1", "prefer_nhwc": "1"}


@dataclass(frozen=True)
class Backend:
    provider: str  # a key of PROVIDERS
    threads: int | None  # None: by input size
    binds_buffers: bool = False  # kd_vision's own files get a `BoundSession`

    def get_thread_count(self, pixels: int) -> int:
        return self.threads or min(1 + (pixels >= TWO_THREAD_PIXELS), os.cpu_count() or 1)


def list_providers(provider: str) -> list[str]:
    """Return the providers to try, the preferred first.

    An installed one may still fail to start.
    """
    if provider not in PROVIDER_CHOICES:
        raise UserError(f"provider must be one of {', '.join(PROVIDER_CHOICES)}, not {provider!r}")
    installed = [
        k for k, name in PROVIDERS.items() if name in onnxruntime.get_available_providers()
    ]
    if provider == "auto":
        return installed
    provider = "cuda" if provider == CUDA_GRAPH_PROVIDER else provider
    if provider not in installed:
        raise UserError(
            f"provider {provider} is not in this ONNX Runtime, which has {', '.join(installed)}: "
            "install onnxruntime-gpu in its place"
        )
    return [provider]


def check_threads(threads: int | None) -> int | None:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise UserError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return threads


def read_metadata(model: bytes) -> dict[str, str]:
    options = _create_session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, [PROVIDERS["cpu"]], enable_fallback=0)
    return dict(session.get_modelmeta().custom_metadata_map)


def open_session(
    model: bytes, backend: Backend, dimensions: dict[str, int], key: str, cuda_graph: bool = False
) -> Any:
    """Create a session for one input shape. `key` identifies the model in TensorRT's cache.

    With `cuda_graph`, it captures a CUDA graph, and an operator without a CUDA kernel is an error.
    """
    options = _create_session_options(backend.get_thread_count(math.prod(dimensions.values())))
    # With fixed dimensions, the graph's shape logic and router selection fold to constants.
    for name, value in dimensions.items():
        options.add_free_dimension_override_by_name(name, value)
    shape = "x".join(map(str, dimensions.values()))
    chain = list(PROVIDERS)[list(PROVIDERS).index(backend.provider) :]
    providers = [
        (PROVIDERS[name], _create_provider_options(name, f"{key}-{shape}")) for name in chain
    ]
    if cuda_graph:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = [(PROVIDERS["cuda"], CUDA_GRAPH_OPTIONS)]
    if backend.provider != "cpu":
        _preload_gpu_libraries()
    try:
        session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise UserError(f"provider {backend.provider} failed: {get_first_line(error)}") from error
    if session.get_providers()[0] != PROVIDERS[backend.provider]:
        raise UserError(f"provider {backend.provider} did not start: check its libraries and GPU")
    # Before 1.23, ONNX Runtime ignores `enable_fallback`, and a failed run would move to the CPU.
    session.disable_fallback()
    return session


def run_session(
    session: Any, names: Sequence[str], inputs: Mapping[str, Array], run_options: Any = None
) -> list[Array]:
    """Return the outputs with these `names`."""
    try:
        return list(session.run(names, inputs, run_options))
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        shapes = ", ".join(str(tensor.shape) for tensor in inputs.values())
        raise UserError(
            f"ONNX Runtime failed on an input of shape {shapes}: {get_first_line(error)}"
        ) from error


def create_uncaptured_run_options() -> Any:
    """Return the options of a run that neither captures nor replays a CUDA graph."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


def create_ort_value(example: Array, device: str) -> Any:
    """Allocate an uninitialized tensor with the shape and type of `example` on `device`."""
    return onnxruntime.OrtValue.ortvalue_from_shape_and_type(
        example.shape, example.dtype.type, device
    )


@cache
def _preload_gpu_libraries() -> None:
    """CUDA and cuDNN from pip are not on the library path. ONNX Runtime loads them since 1.21."""
    if hasattr(onnxruntime, "preload_dlls"):
        with redirect_stdout(sys.stderr):  # it prints the libraries that it cannot find
            onnxruntime.preload_dlls()


def _create_session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Threads spin between the operators of a frame, and sleep between frames.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _create_provider_options(provider: str, engine: str) -> dict[str, str]:
    if provider != "tensorrt":
        return {}
    directory = get_cache_directory() / "tensorrt" / engine
    directory.mkdir(parents=True, exist_ok=True)
    # Without trt_fp16_enable and trt_int8_enable, TensorRT 10 keeps the graph's precisions. With
    # either, it could also lower the precision of the state matrices.
    return {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(directory)}
