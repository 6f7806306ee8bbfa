"""The channel router: gates each channel of a neck level, per frame."""

import torch
from torch import Tensor, nn
from torch.nn import functional

REDUCTION = 4
MOMENTUM = 0.1  # of the running mean, as in a batch norm


class Router(nn.Module):
    """Every parameter is stacked along its first axis, once per input size."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = channels // REDUCTION
        self.squeeze = nn.Parameter(torch.randn(1, channels, hidden) / channels**0.5)
        self.squeeze_bias = nn.Parameter(torch.zeros(1, hidden))
        self.expand = nn.Parameter(torch.randn(1, hidden, channels) / channels**0.5)
        self.expand_bias = nn.Parameter(torch.zeros(1, channels))

    def compute_gates(self, x: Tensor, size_index: int | Tensor) -> Tensor:
        """Return (batch, channels), from 0 to 1."""
        mean = functional.adaptive_avg_pool2d(x, 1).flatten(1)
        hidden = mean @ self.squeeze[size_index]
        if self.training:
            # Channel means vary little between frames, so with a learned bias a ReLU unit soon dies
            # for all of them. Centered on the batch, it is active for about half of the frames.
            bias = -hidden.mean(0)
            with torch.no_grad():
                running = self.squeeze_bias
                running[size_index] = running[size_index].lerp(bias.to(running), MOMENTUM)
        else:
            bias = self.squeeze_bias[size_index]
        hidden = (hidden + bias).relu()
        return (hidden @ self.expand[size_index] + self.expand_bias[size_index]).sigmoid()

    def forward(self, x: Tensor, size_index: int | Tensor) -> Tensor:
        return x * self.compute_gates(x, size_index).to(x.dtype).reshape(
            -1, self.expand.shape[-1], 1, 1
        )
