"""Keeps an ONNX Runtime session per input shape."""

import threading
from collections.abc import Callable
from functools import lru_cache

from kd_vision.runtime.sessions import Session

MAX_SHAPES_PER_SIZE = 16
EXTRA_SIZES = 2  # besides as many as the model offers


class SessionCache:
    """Each input size has its own LRU cache, so that one size's shapes never evict another's."""

    def __init__(
        self, create_session: Callable[[tuple[int, int]], Session], size_count: int
    ) -> None:
        self._lock = threading.Lock()
        self._get_size_cache = lru_cache(size_count + EXTRA_SIZES)(
            lambda _size: lru_cache(MAX_SHAPES_PER_SIZE)(create_session)
        )

    def get_session(self, input_size: tuple[int, int]) -> Session:
        with self._lock:
            return self._get_size_cache(max(input_size))(input_size)

    def release_sessions(self, size: int) -> None:
        """Free the sessions of one input size, with the memory that they have reserved."""
        with self._lock:
            self._get_size_cache(size).cache_clear()
