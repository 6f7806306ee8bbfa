"""Pinned host memory from the CUDA driver, and the lock that protects CUDA graph capture.

ONNX Runtime's Python API allocates pinned memory only for plugin providers.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kd_vision.utils.array_types import Array

# ONNX Runtime captures in CUDA's global mode, in which another thread's allocation or
# synchronization is an error. Every use of the CUDA provider therefore holds this lock.
CUDA_LOCK = threading.RLock()
DEVICE_INDEX = 0  # the CUDA provider's default
CU_MEMHOSTALLOC_DEVICEMAP = 2


def allocate_pinned_array(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Return an uninitialized array that kernels can access at its host address."""
    byte_count, pointer = math.prod(shape) * np.dtype(dtype).itemsize, ctypes.c_void_p()
    _call_in_context(
        "cuMemHostAlloc",
        ctypes.byref(pointer),
        ctypes.c_size_t(byte_count),
        CU_MEMHOSTALLOC_DEVICEMAP,
    )
    buffer = (ctypes.c_byte * byte_count).from_address(pointer.value or 0)
    # The array and its views keep `buffer` alive. At exit, the driver may already be unloaded.
    weakref.finalize(buffer, _call_in_context, "cuMemFreeHost", pointer).atexit = False
    return np.frombuffer(buffer, dtype).reshape(shape)


@cache
def _load_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _retain_primary_context() -> ctypes.c_void_p:
    """Return the context that the CUDA runtime, and so ONNX Runtime, uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGet", ctypes.byref(device), DEVICE_INDEX)
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call_in_context(function: str, *arguments: object) -> None:
    """A finalizer may run in a thread that has no current context."""
    with CUDA_LOCK:
        _call_driver("cuCtxPushCurrent_v2", _retain_primary_context())
        try:
            _call_driver(function, *arguments)
        finally:
            _call_driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _call_driver(function: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}")
