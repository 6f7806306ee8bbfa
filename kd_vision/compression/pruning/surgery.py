"""Removes channels from tensors, and hooks the layers that use them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kd_vision.student.weights import replace_tensor


class Axis(NamedTuple):
    """One dimension of one tensor."""

    module: nn.Module
    name: str
    dim: int

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.name)
        return tensor


def get_output_axes(*layers: nn.Module) -> list[Axis]:
    """Return the axes that index these layers' output channels."""
    names = "weight", "bias", "running_mean", "running_var"
    return [
        Axis(m, name, 0) for m in layers for name in names if getattr(m, name, None) is not None
    ]


@torch.no_grad()
def prune_axes(axes: Iterable[Axis], kept: Tensor) -> None:
    for axis in axes:
        replace_tensor(axis.module, axis.name, axis.tensor.index_select(axis.dim, kept))


@contextmanager
def forward_pre_hooks(
    modules: Iterable[nn.Module], hook: Callable[[nn.Module, Tensor], None]
) -> Iterator[None]:
    """Call `hook` with each module and its input, whenever the module runs."""
    handles = [m.register_forward_pre_hook(lambda m, inputs: hook(m, inputs[0])) for m in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
