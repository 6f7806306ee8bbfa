"""Head pruning by entropy: a head with near-uniform attention is removed."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from kd_vision.compression.pruning.surgery import (
    Axis,
    forward_pre_hooks,
    get_output_axes,
    prune_axes,
)
from kd_vision.student.mixer import HEAD_STATES, Mixer
from kd_vision.student.network import Student

# Per level: the frozen state indices, and their rows of each tensor at the time of freezing.
FrozenHeads = list[tuple[Tensor, list[Tensor]]]


def compute_head_entropies(student: Student, run_images: Callable[[], None]) -> list[Tensor]:
    """Return each head's mean entropy per level, from 0 (one token) to 1 (uniform)."""
    entropies = defaultdict(list)

    @torch.no_grad()
    def hook(mixer: nn.Module, x: Tensor) -> None:
        assert isinstance(mixer, Mixer)
        attention = mixer.compute_attention(x).float()
        entropy = torch.special.entr(attention).sum(-1) / math.log(max(2, attention.shape[-1]))
        entropies[mixer].append(entropy.unflatten(1, (-1, HEAD_STATES)).mean((0, 2)))

    with forward_pre_hooks([level.mixer for level in student.levels], hook):
        run_images()
    return [torch.stack(entropies[level.mixer]).mean(0) for level in student.levels]


def select_heads_to_prune(entropies: Tensor, min_heads: int) -> Tensor:
    """Select heads above mean - 0.5 std, keeping an even number of at least `min_heads`."""
    low_entropy_count = int((entropies <= entropies.mean() - entropies.std(correction=0) / 2).sum())
    kept_count = max(low_entropy_count, min_heads)
    return entropies.argsort(stable=True)[kept_count + kept_count % 2 :]


def _get_state_axes(mixer: Mixer) -> list[Axis]:
    """Return every axis with a row per state. The last two produce the head's output."""
    return [
        Axis(mixer.state_matrix, "weight", 1),
        *get_output_axes(*mixer.attention_projection, *mixer.b_projection, *mixer.c_projection),
    ]


def freeze_heads(student: Student, heads: list[Tensor]) -> FrozenHeads:
    frozen = []
    for level, head_indices in zip(student.levels, heads, strict=True):
        states = (
            head_indices[:, None] * HEAD_STATES + torch.arange(HEAD_STATES).to(head_indices)
        ).flatten()
        rows = [
            axis.tensor.detach().index_select(axis.dim, states)
            for axis in _get_state_axes(level.mixer)
        ]
        frozen.append((states, rows))
    return frozen


@torch.no_grad()
def restore_frozen_heads(student: Student, frozen: FrozenHeads, output_scale: float) -> None:
    """Undo the optimizer's update of the frozen heads, and scale their output."""
    for level, (states, rows) in zip(student.levels, frozen, strict=True):
        scaled = [*rows[:-2], *(row * output_scale for row in rows[-2:])]
        for axis, row in zip(_get_state_axes(level.mixer), scaled, strict=True):
            axis.tensor.index_copy_(axis.dim, states, row)


def prune_heads(student: Student, frozen: FrozenHeads) -> None:
    for level, (states, _) in zip(student.levels, frozen, strict=True):
        matrix = level.mixer.state_matrix
        all_states = torch.arange(matrix.mask.shape[-1]).to(states)
        others = [Axis(matrix, "weight", 2), Axis(matrix, "mask", 1), Axis(matrix, "mask", 2)]
        prune_axes(
            [*_get_state_axes(level.mixer), *others], all_states[~torch.isin(all_states, states)]
        )
