"""Prevents glibc from mapping and unmapping every large buffer."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FRAME_MEGABYTES = 32  # a 4K frame fits
TENSOR_MEGABYTES = 1024


def reuse_large_buffers(megabytes: int) -> None:
    """Allocate buffers up to this size from the heap, which avoids page faults on every frame.

    It affects the whole process, so only commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, megabytes << 20)
        mallopt(M_TRIM_THRESHOLD, min(4 * megabytes, 2047) << 20)
