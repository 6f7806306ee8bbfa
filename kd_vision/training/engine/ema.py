"""The exponential moving average of a student's weights, which is what a run exports."""

import copy

import torch

from kd_vision.student.network import Student

MAX_DECAY = 0.998


class ModelEma:
    """Valid until the student's tensors are replaced."""

    def __init__(self, student: Student) -> None:
        self.module = copy.deepcopy(student).eval().requires_grad_(False)
        self.update_count = 0
        self._averages, self._sources = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (self.module, student)
        )

    @torch.no_grad()
    def update(self) -> None:
        """Average over about the last tenth of the updates, with a decay of at most MAX_DECAY."""
        self.update_count += 1
        weight = max(1 - MAX_DECAY, 10 / (9 + self.update_count))
        torch._foreach_lerp_(self._averages, self._sources, weight)
