from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kd_vision.runtime.latency_budget import LatencyBudget

COSTS = {320: 2, 416: 3.4, 512: 5, 640: 8}


def simulate_sizes(budget, get_latency, seconds):
    """Return the sequence of sizes for a 30 Hz camera. `get_latency` takes the size and time."""
    used = []
    for now in np.arange(0, seconds, 1 / 30):
        used.append(budget.size)
        budget.record(get_latency(budget.size, now), now)
    return [size for size, _ in groupby(used)]


def test_latency_budget_reduces_the_size_under_load_and_restores_it():
    def get_latency(size, now):
        return COSTS[size] * (2.5 if 10 < now < 20 else 1)

    assert simulate_sizes(LatencyBudget(6, COSTS), get_latency, 40) == [512, 320, 512]


@given(st.floats(1, 12), st.integers(0, 99))
def test_latency_budget_does_not_oscillate_under_jitter_and_outliers(allowed, seed):
    random = np.random.default_rng(seed)

    def get_latency(size, _):
        return COSTS[size] * random.uniform(0.95, 1.05) * (10 if random.random() < 0.02 else 1)

    assert len(simulate_sizes(LatencyBudget(allowed, COSTS), get_latency, 30)) <= 2


def test_latency_budget_backs_off_from_a_size_that_keeps_failing():
    tried = simulate_sizes(
        LatencyBudget(10, COSTS), lambda size, _: 20 if size == 640 else COSTS[size], 240
    )
    assert 2 <= tried.count(640) <= 8
