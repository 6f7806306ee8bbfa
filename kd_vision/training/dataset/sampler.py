"""Samples the training order, with repeat factors for images of rare classes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from kd_vision.training.labeling.pseudo_labels import Example
from kd_vision.utils.array_types import Array


class RepeatFactorSampler:
    """A class with frequency f has the repeat factor max(1, sqrt(frequency_threshold / f))."""

    def __init__(self, examples: Sequence[Example], frequency_threshold: float, seed: int) -> None:
        self._seed = seed
        has_class = np.array([example.present_classes for example in examples])
        self.repeat_factors: Array = np.sqrt(
            frequency_threshold / has_class.mean(0).clip(1e-6)
        ).clip(1)
        weights = (has_class * self.repeat_factors).max(1).clip(1)
        weights *= [example.sampling_weight for example in examples]
        self._edges = weights.cumsum() / weights.mean()
        self._get_epoch = lru_cache(1)(self._sample_epoch)

    def sample_indices(self, start: int, count: int) -> list[int]:
        """Return `count` image indices from position `start` of the concatenated epochs."""
        total = len(self._edges)
        epochs = range(start // total, (start + count - 1) // total + 1)
        return list(np.concatenate([self._get_epoch(e) for e in epochs])[start % total :][:count])

    def _sample_epoch(self, number: int) -> Array:
        """Systematic sampling, one draw per image: with equal weights, each image occurs once."""
        random, total = np.random.default_rng([self._seed, 0, number]), len(self._edges)
        draws = np.arange(total) + random.uniform(1e-6, 1 - 1e-6)
        return random.permutation(np.searchsorted(self._edges, draws))
