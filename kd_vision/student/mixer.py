"""The Efficient ViM mixer: a state-space layer that mixes channels on N states, not on L tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_STATES = 8  # a head is one 8 x 8 block of the state matrix
ROW_SUM_LIMIT = 0.9  # keeps the recurrence stable


def create_block_mask(states: int, block: int) -> Tensor:
    """(states, states): true inside the diagonal blocks."""
    block_index = torch.arange(states) // block
    return block_index[:, None] == block_index


def to_tokens(feature_map: Tensor) -> Tensor:
    """(batch, channels, h, w) to (batch, h * w, channels). Free for a channels-last map."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


class StateMatrix(nn.Module):
    """The block-diagonal matrix A, once per input size."""

    mask: Tensor

    def __init__(self, states: int) -> None:
        super().__init__()
        self.register_buffer("mask", create_block_mask(states, HEAD_STATES)[None])
        self.weight = nn.Parameter(
            (torch.eye(states) / 2 + 0.02 * torch.randn(1, states, states)) * self.mask
        )

    def compute_matrices(self) -> Tensor:
        """(sizes, N, N)"""
        matrix = self.weight * self.mask
        return matrix / (matrix.abs().sum(-1, keepdim=True) / ROW_SUM_LIMIT).clamp(min=1)

    def forward(self) -> Tensor:
        """I + A + ... + A^7, which factors as (I + A)(I + A^2)(I + A^4)."""
        power = self.compute_matrices()
        series = power + torch.eye(power.shape[-1], device=power.device)
        for _ in range(2):
            power = power @ power
            series = series + series @ power
        return series


def _create_projection(channels: int, states: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, states, 1), nn.Conv2d(states, states, 3, padding=1, groups=states)
    )


class Mixer(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        states = heads * HEAD_STATES
        # B, C and d are separate branches, so that each has its own INT8 range.
        self.b_projection = _create_projection(channels, states)
        self.c_projection = _create_projection(channels, states)
        self.attention_projection = _create_projection(channels, states)
        self.state_matrix = StateMatrix(states)
        self.norm = nn.LayerNorm(channels)
        self.value = nn.Linear(channels, channels)
        self.gate = nn.Linear(channels, channels)
        self.out = nn.Linear(channels, channels)
        # Zero initialization makes a new mixer an identity on the pretrained features.
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    @property
    def heads(self) -> int:
        return self.state_matrix.weight.shape[-1] // HEAD_STATES

    def compute_attention(self, x: Tensor) -> Tensor:
        """Return (batch, N, L): a distribution over the tokens per state."""
        return functional.softmax(self.attention_projection(x).flatten(2), -1)

    def forward(self, x: Tensor, size_index: int | Tensor) -> Tensor:
        """(batch, channels, h, w) to the same shape."""
        pooled_states = (self.compute_attention(x) * self.b_projection(x).flatten(2)) @ to_tokens(x)
        with torch.autocast(x.device.type, enabled=False):
            series = self.state_matrix()[size_index]
            states = self.norm(series @ pooled_states.to(series.dtype)).to(x.dtype)
        mixed = self.out(self.value(states) * functional.silu(self.gate(states)))
        y: Tensor = to_tokens(self.c_projection(x)) @ mixed
        return y.reshape(-1, x.shape[2], x.shape[3], self.out.out_features).permute(0, 3, 1, 2)
