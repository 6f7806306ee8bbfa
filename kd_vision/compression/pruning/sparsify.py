"""Block sparsity of the state matrices."""

import torch

from kd_vision.student.mixer import HEAD_STATES, StateMatrix, create_block_mask
from kd_vision.student.network import Student

WIDE_BLOCKS_ABOVE = 1024  # pixels


def get_block_size(size: int) -> int:
    return 2 * HEAD_STATES if size > WIDE_BLOCKS_ABOVE else HEAD_STATES


def _create_checkerboard(like: torch.Tensor) -> torch.Tensor:
    index = torch.arange(like.shape[-1], device=like.device)
    return (index[:, None] + index) % 2 == 1


def _list_state_matrices(student: Student) -> list[tuple[StateMatrix, int, int]]:
    """List (state matrix, size index, block size) for every level and input size."""
    sizes = list(enumerate(student.sizes.tolist()))
    return [
        (level.mixer.state_matrix, i, get_block_size(size))
        for level in student.levels
        for i, size in sizes
    ]


@torch.no_grad()
def update_block_masks(student: Student, sparse: bool) -> None:
    """Set each size's block size. Two 8 x 8 blocks pack into a 16 x 16 one exactly."""
    for matrix, index, block in _list_state_matrices(student):
        mask = matrix.mask[index]
        inside, heads = (
            create_block_mask(len(mask), n).to(mask.device) for n in (block, HEAD_STATES)
        )
        matrix.weight[index] *= mask
        opened = ~heads & ~_create_checkerboard(mask) if sparse else ~heads
        matrix.mask[index] = (mask | opened) & inside
        matrix.weight[index] *= matrix.mask[index]


@torch.no_grad()
def sparsify(student: Student, target_sparsity: float) -> None:
    """Zero this fraction of each block: odd checkerboard entries first, then by magnitude."""
    for matrix, index, block in _list_state_matrices(student):
        weight, mask = matrix.weight[index], matrix.mask[index]
        importance = weight.abs() - _create_checkerboard(mask) * (weight.abs().max() + 1)
        importance = importance.masked_fill(~mask, -torch.inf).fill_diagonal_(torch.inf)
        count = min(round(target_sparsity * block**2), block**2 - block)
        for start in range(0, len(mask), block):
            span = slice(start, start + block)
            pruned = importance[span, span].flatten().argsort(stable=True)[:count]
            mask[start + pruned // block, start + pruned % block] = False
        weight *= mask


def measure_sparsity(student: Student) -> float:
    """Return the fraction of zeros within the blocks."""
    counts = [
        (int(m.mask[i].sum()), m.mask.shape[-1] * block)
        for m, i, block in _list_state_matrices(student)
    ]
    return 1 - sum(kept for kept, _ in counts) / sum(total for _, total in counts)
