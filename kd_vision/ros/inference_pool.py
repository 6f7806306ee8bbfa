"""Runs inference in worker threads, so that one camera's frame overlaps with another's.

Only the network runs there, without the GIL. All other steps stay in the executor's thread, so the
node's state needs no locks.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from rclpy.node import Node

from kd_vision.utils.array_types import Array

WORKER_COUNT = 2

GetOutputs = Callable[[], list[Array]]  # returns the network's outputs, or raises its error
FinishFrame = Callable[[GetOutputs], None]


class InferencePool:
    """Frames finish in the order of their submission."""

    def __init__(self, node: Node) -> None:
        self._workers = ThreadPoolExecutor(WORKER_COUNT, "inference")
        self._in_flight: deque[tuple[Future[list[Array]], FinishFrame]] = deque()
        self._guard = node.create_guard_condition(self.finish_ready_frames)

    def submit_frame(self, infer: GetOutputs, finish: FinishFrame) -> None:
        """Block until a worker is free, so that the executor's next frame is still the newest."""
        future = self._workers.submit(infer)
        self._in_flight.append((future, finish))
        future.add_done_callback(lambda _: self._guard.trigger())
        if len(self._in_flight) == WORKER_COUNT:
            self._finish_oldest_frame()

    def finish_ready_frames(self) -> None:
        while self._in_flight and self._in_flight[0][0].done():
            self._finish_oldest_frame()

    def finish_all_frames(self) -> None:
        while self._in_flight:
            self._finish_oldest_frame()

    def _finish_oldest_frame(self) -> None:
        future, finish = self._in_flight.popleft()
        finish(future.result)
