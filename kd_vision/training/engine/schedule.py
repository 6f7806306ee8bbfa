"""The training schedule. Times are fractions of the budget, in minutes or in epochs."""

import math

from kd_vision.runtime.preprocessing import SIZE_RANGE, SIZE_STEP
from kd_vision.training.config import ScheduleConfig

WARMUP_END = 0.02
SPARSIFICATION_SPAN = (0.12, 0.16)
HEAD_PRUNING_SPAN = (0.16, 0.19)
CHANNEL_PRUNING_SPAN = (0.2, 0.35)
CHANNEL_PRUNING_ROUNDS = 5
LR_DECAY_START = 0.35
FULL_SIZE_START = 0.7
MOSAIC_END = 0.85
PER_SIZE_START = 0.96
LARGE_SIZE_INTERVAL = 4  # steps
PER_SIZE_LR_SCALE = 0.15
FINAL_LR_SCALE = 0.02


def get_span_fraction(span: tuple[float, float], fraction: float) -> float:
    """Return the position of `fraction` within `span`, clipped to 0..1."""
    return min(max((fraction - span[0]) / (span[1] - span[0]), 0), 1)


def get_learning_rate(config: ScheduleConfig, fraction: float, prunes: bool) -> float:
    shared_end = PER_SIZE_START if len(config.input_sizes) > 1 else 1
    if fraction >= shared_end:
        decay = get_span_fraction((PER_SIZE_START, 1), fraction)
        return config.learning_rate * PER_SIZE_LR_SCALE * (1 - decay)
    decay = get_span_fraction((LR_DECAY_START, shared_end), fraction)
    learning_rate = config.learning_rate * (1 - (1 - FINAL_LR_SCALE) * decay)
    if prunes and SPARSIFICATION_SPAN[0] <= fraction < SPARSIFICATION_SPAN[1]:
        learning_rate /= 3
    return learning_rate * min(1, 0.05 + fraction / WARMUP_END)


def get_input_size(config: ScheduleConfig, fraction: float) -> int:
    growth = get_span_fraction((0, FULL_SIZE_START), fraction)
    scale = config.first_scale + (1 - config.first_scale) * growth
    return max(SIZE_RANGE[0], math.floor(config.size * scale / SIZE_STEP + 1e-9) * SIZE_STEP)


def get_router_sizes(config: ScheduleConfig, fraction: float) -> list[int]:
    """Return the input sizes that have their own routers and state matrices at `fraction`."""
    return config.input_sizes if fraction >= PER_SIZE_START else [config.size]
