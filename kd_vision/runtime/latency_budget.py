"""Selects the largest input size whose latency is within a budget."""

from collections import deque
from collections.abc import Mapping
from statistics import median

WINDOW_FRAMES = 9  # the median rejects outliers, and follows a sustained load within five frames
# a larger size's predicted latency must be within this fraction of the budget
MAX_UTILIZATION = 0.85
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 2.0, 64.0  # how long that prediction must hold
SETTLED_SECONDS = 20.0


class LatencyBudget:
    """An upgrade that has to be reverted doubles the backoff, which prevents oscillation."""

    def __init__(self, seconds: float, costs: Mapping[int, float]) -> None:
        """`costs` is the latency in seconds at each size, all measured under the same load."""
        self._seconds, self._costs = seconds, costs
        self._latencies: deque[float] = deque(maxlen=WINDOW_FRAMES)
        self._backoff_seconds = MIN_BACKOFF_SECONDS
        self._headroom_since: float | None = None
        self._raised_at = -SETTLED_SECONDS
        self.size = self._find_largest_size(seconds)
        self.exceeded = False  # even at the smallest size

    def _find_largest_size(self, cost: float) -> int:
        fitting = [size for size, size_cost in self._costs.items() if size_cost <= cost]
        return max(fitting, default=min(self._costs))

    def record(self, seconds: float, now: float) -> None:
        """Record the latency of a frame at the current size. `now` is from a monotonic clock."""
        self._latencies.append(seconds)
        if len(self._latencies) < WINDOW_FRAMES:
            return
        median_seconds = median(self._latencies)
        max_cost = self._costs[self.size] * self._seconds / median_seconds
        self.exceeded = median_seconds > self._seconds and self.size == min(self._costs)
        if median_seconds > self._seconds and not self.exceeded:
            failed = now - self._raised_at < SETTLED_SECONDS
            self._backoff_seconds = (
                min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)
                if failed
                else MIN_BACKOFF_SECONDS
            )
            below = max(size for size in self._costs if size < self.size)
            self._set_size(min(below, self._find_largest_size(max_cost)))
        elif (larger := self._find_largest_size(MAX_UTILIZATION * max_cost)) <= self.size:
            self._headroom_since = None
        elif self._headroom_since is None:
            self._headroom_since = now
        elif now - self._headroom_since >= self._backoff_seconds:
            self._raised_at = now
            self._set_size(larger)

    def _set_size(self, size: int) -> None:
        self.size, self._headroom_since = size, None
        self._latencies.clear()
