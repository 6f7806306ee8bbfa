"""Fuses constant batch norms into convolutions, which saves memory traffic."""

from collections.abc import Collection
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights


@torch.no_grad()
def fuse_batch_norms(model: nn.Module, only: Collection[nn.Module] | None = None) -> None:
    """Fuse each batch norm that is declared right after a convolution (one of `only`, if given)."""
    for (_, conv), (name, norm) in pairwise(list(model.named_modules())):
        if not isinstance(conv, nn.Conv2d) or not hasattr(norm, "running_var"):
            continue
        if only is not None and conv not in only:
            continue
        state = norm.state_dict()
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            state["running_mean"],
            state["running_var"],
            getattr(norm, "eps", 1e-5),  # DETR's frozen batch norms have no such attribute
            state["weight"],
            state["bias"],
        )
        # timm's norm layers include their activation.
        model.set_submodule(name, getattr(norm, "act", nn.Identity()))
