"""Suppresses the output of C libraries that have no option for it, such as libpng and libjpeg."""

import ctypes
import os
import platform
import threading
from contextlib import AbstractContextManager, nullcontext


class _StderrSuppressor:
    """Points glibc's `stderr` variable at the null device while any thread is in the context.

    File descriptor 2 is unchanged. Python, C++ streams and the ROS logger do not read the variable
    for each line, so other threads' log lines still appear.
    """

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        self._variable = ctypes.c_void_p.in_dll(libc, "stderr")
        self._original = self._variable.value
        self._null_stream = libc.fopen(os.fsencode(os.devnull), b"we") or self._original
        self._lock, self._depth = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            self._variable.value = self._null_stream

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._variable.value = self._original


# Only glibc documents that `stderr` may be assigned.
suppress_stderr: AbstractContextManager[None] = (
    _StderrSuppressor() if platform.libc_ver()[0] == "glibc" else nullcontext()
)
