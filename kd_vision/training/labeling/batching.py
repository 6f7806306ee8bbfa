"""Fills a teacher's cache in batches.

Worker threads decode, preprocess, postprocess and write. The calling thread runs the network.
"""

from collections import deque
from concurrent.futures import Executor, Future
from typing import NamedTuple

from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.labeling.inference import TeacherRunner
from kd_vision.training.labeling.tta import TtaTransform
from kd_vision.training.teachers.base import DeferredEntry, TeacherInput

QUEUED_BATCHES = 2  # before and after the network
MAX_OPEN_BATCHES = 32  # limits the memory if the inputs have many shapes


class _Request(NamedTuple):
    image: ImageRecord
    transform: TtaTransform
    teacher_input: TeacherInput


class BatchQueue:
    """Groups inputs of equal shape. An image's entries are stored once `flush` has returned."""

    def __init__(self, runner: TeacherRunner, pool: Executor) -> None:
        self._runner, self._teacher, self._pool = runner, runner.teacher, pool
        self._loads: deque[Future[list[_Request]]] = deque()
        self._open_batches: dict[tuple[int, ...], list[_Request]] = {}  # by shape, the oldest first
        self._writes: deque[Future[None]] = deque()

    def add_image(self, image: ImageRecord) -> None:
        """Request the image's uncached entries. It blocks while the queues are full."""
        if transforms := self._runner.find_uncached(image):
            self._loads.append(self._pool.submit(self._load_requests, image, transforms))
        max_length = QUEUED_BATCHES * self._teacher.batch_size
        self._collect_loads(max_length)
        self._wait_for_writes(max_length)

    def flush(self) -> None:
        self._collect_loads(0)
        self._run_oldest_batches(0)
        self._wait_for_writes(0)

    def _load_requests(self, image: ImageRecord, transforms: list[TtaTransform]) -> list[_Request]:
        pixels = image.sample.read()
        return [
            _Request(image, transform, self._teacher.preprocess_image(transform.apply(pixels)))
            for transform in transforms
        ]

    def _collect_loads(self, max_remaining: int) -> None:
        while len(self._loads) > max_remaining:
            for request in self._loads.popleft().result():
                shape = request.teacher_input.pixels.shape
                self._open_batches.setdefault(shape, []).append(request)
                if len(self._open_batches[shape]) == self._teacher.batch_size:
                    self._run_batch(shape)
                self._run_oldest_batches(MAX_OPEN_BATCHES)

    def _run_oldest_batches(self, max_remaining: int) -> None:
        while len(self._open_batches) > max_remaining:
            self._run_batch(next(iter(self._open_batches)))

    def _run_batch(self, shape: tuple[int, ...]) -> None:
        requests = self._open_batches.pop(shape)
        entries = self._teacher.encode_batch([request.teacher_input for request in requests])
        for request, entry in zip(requests, entries, strict=True):
            self._writes.append(self._pool.submit(self._store_entry, request, entry))

    def _store_entry(self, request: _Request, create_entry: DeferredEntry) -> None:
        self._runner.store_entry(request.image, request.transform, create_entry())

    def _wait_for_writes(self, max_remaining: int) -> None:
        while len(self._writes) > max_remaining:
            self._writes.popleft().result()
