"""Selects the torch device and precision, and copies from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware supports bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def copy_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors in float32 on the CPU, with a single transfer."""
    flat = torch.cat([tensor.float().flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def get_thread_count() -> int:
    return torch.get_num_threads()
