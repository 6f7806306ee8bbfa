"""A thread pool for per-image work that releases the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

import torch

from kd_vision.training.utils.device import get_thread_count

MAX_CHUNK_SIZE, MIN_CHUNKS_PER_THREAD = 16, 4

Item = TypeVar("Item")
Value = TypeVar("Value")


@contextmanager
def create_thread_pool() -> Iterator[Executor]:
    """Yield a worker per core, each with one torch thread. Exiting cancels the queued tasks."""
    thread_count = get_thread_count()
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # the workers also changed the default of new threads


def map_in_chunks(
    pool: Executor, function: Callable[[Item], Value], items: Sequence[Item]
) -> Iterator[Value]:
    """Like `pool.map`, but several items share the overhead of a task."""
    size = min(len(items) // (MIN_CHUNKS_PER_THREAD * get_thread_count()) or 1, MAX_CHUNK_SIZE)
    chunks = (items[start : start + size] for start in range(0, len(items), size))
    return chain.from_iterable(pool.map(lambda chunk: list(map(function, chunk)), chunks))
