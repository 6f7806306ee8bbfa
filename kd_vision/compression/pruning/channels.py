"""Channel pruning: by router gates in the neck, and by first-order importance elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kd_vision.compression.pruning.channel_groups import (
    ChannelGroup,
    find_inner_groups,
    find_routed_groups,
)
from kd_vision.compression.pruning.cost import Cost, CostModel
from kd_vision.compression.pruning.surgery import forward_pre_hooks, prune_axes
from kd_vision.student.backbone import get_early_layers
from kd_vision.student.mixer import to_tokens
from kd_vision.student.network import Student
from kd_vision.student.router import Router

CHANNEL_STEP = 16  # the SIMD width of the INT8 kernels
SMALL_OBJECT_LAYERS = 3
MOMENT_ROWS = 4096  # per batch
RIDGE = 1e-3


class _ChannelStatistics:
    """Accumulates each consumer's input statistics and each router's gates over batches."""

    def __init__(self) -> None:
        self.moments: dict[nn.Module, Any] = defaultdict(float)  # (channels, channels)
        self.importances: dict[nn.Module, Any] = defaultdict(float)  # (channels,)
        self.gate_sums: dict[nn.Module, Any] = defaultdict(float)  # (channels,)

    def hook(self, module: nn.Module, x: Tensor) -> None:
        value = x.detach()
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            if isinstance(module, Router):
                self.gate_sums[module] += module.compute_gates(value.float(), 0).mean(0)
                return
            rows = to_tokens(value).flatten(0, 1)
            rows = rows[:: len(rows) // MOMENT_ROWS | 1].float()
            self.moments[module] += rows.T @ rows

        def gradient_hook(gradient: Tensor) -> None:
            # The first-order change of each image's loss if the channel is removed.
            self.importances[module] += (value * gradient).float().sum((2, 3)).abs().sum(0)

        x.register_hook(gradient_hook)


def prune_channels(
    student: Student,
    widths: Sequence[int],
    budget: Cost,
    small_objects: bool,
    backpropagate: Callable[[], None],
) -> None:
    """Prune the neck levels to `widths`, then other channels until the cost is within `budget`.

    `backpropagate` runs a few batches forward and backward, down to the pixels.
    """
    routed, inner = find_routed_groups(student), find_inner_groups(student)
    if small_objects:
        protected = get_early_layers(student.backbone)[:SMALL_OBJECT_LAYERS]
        inner = [group for group in inner if group.axes[0].module not in protected]
    statistics = _ChannelStatistics()
    readers = [reader for group in (*routed, *inner) for reader in group.readers]
    with forward_pre_hooks(
        [*readers, *(level.router for level in student.levels)], statistics.hook
    ):
        backpropagate()
    for level, group, width in zip(student.levels, routed, widths, strict=True):
        _prune_group(group, statistics.gate_sums[level.router], width, statistics)
    importances = [statistics.importances[group.readers[0]] for group in inner]
    inner_widths = _choose_widths(budget, CostModel(student), inner, importances)
    for group, importance, width in zip(inner, importances, inner_widths, strict=True):
        _prune_group(group, importance, width, statistics)


def _choose_widths(
    budget: Cost, costs: CostModel, groups: list[ChannelGroup], importances: list[Tensor]
) -> list[int]:
    """Greedily remove the 16 channels with the lowest importance per cost."""
    widths = [group.width for group in groups]
    ranked = [importance.sort(descending=True).values for importance in importances]
    # Parameters and compute are comparable as fractions of the budget. Each counts only while it
    # exceeds its budget.
    total = np.divide(costs.compute_total(), budget)
    cost_fractions = [np.divide(costs.compute_per_channel(group), budget) for group in groups]

    def get_next_width(i: int) -> int:
        return (widths[i] - 1) // CHANNEL_STEP * CHANNEL_STEP

    def get_importance_per_cost(i: int) -> float:
        return float(ranked[i][get_next_width(i) : widths[i]].mean()) / float(
            cost_fractions[i] @ (total > 1)
        )

    while (total > 1).any() and (
        open_groups := [i for i in range(len(groups)) if get_next_width(i)]
    ):
        i = min(open_groups, key=get_importance_per_cost)
        total -= cost_fractions[i] * (widths[i] - get_next_width(i))
        widths[i] = get_next_width(i)
    return widths


@torch.no_grad()
def _prune_group(
    group: ChannelGroup, ranking: Tensor, width: int, statistics: _ChannelStatistics
) -> None:
    """Keep the top `width` channels. Consumers get a least-squares estimate of the others."""
    if width >= group.width:
        return
    order = ranking.argsort(descending=True, stable=True)
    kept, pruned = order[:width].sort().values, order[width:]
    for reader in group.readers:
        assert isinstance(reader, nn.Conv2d)
        moments = statistics.moments[reader].double()
        kept_moments = moments[kept][:, kept]
        kept_moments = kept_moments + torch.diag(RIDGE * kept_moments.diagonal() + 1e-6)
        reconstruction = torch.linalg.solve(kept_moments, moments[kept][:, pruned]).float()
        reader.weight[:, kept] += torch.einsum(
            "olhw,kl->okhw", reader.weight[:, pruned], reconstruction
        )
    prune_axes(group.all_axes, kept)
