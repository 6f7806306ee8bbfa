"""The student's hyperparameters. Imports no torch, so that the CLI can read the defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """The dense network, before any pruning."""

    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    widths: tuple[int, int, int] = (64, 96, 128)  # neck channels at strides 8, 16 and 32
    heads: int = 12  # per mixer
    head_width: int = 96
    head_depth: int = 1
