"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is orthogonalized.

torch.optim.Muon takes no convolution kernels, iterates in bfloat16, which most CPUs emulate, and
launches kernels per matrix.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # AdamW's usual one, so that both take the same learning rate


def orthogonalize_matrices(matrices: list[Tensor]) -> list[Tensor]:
    """Move each matrix's singular values close to 1, by Newton-Schulz iteration.

    It iterates on the Gram matrices, which halves the work and lets matrices of equal short side
    form one batch.
    """
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    by_short_side: dict[int, list[int]] = defaultdict(list)
    for index, matrix in enumerate(wide):
        by_short_side[len(matrix)].append(index)
    results, (a, b, c) = list(matrices), NEWTON_SCHULZ_COEFFICIENTS
    for side, indices in by_short_side.items():
        gram = torch.stack([wide[index] @ wide[index].T for index in indices])
        squared_norms = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-24
        gram, identity = gram / squared_norms, torch.eye(side, device=gram.device)
        transforms = squared_norms.rsqrt() * identity
        for step in range(1, NEWTON_SCHULZ_STEPS + 1):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
            transforms = factor @ transforms
            if step < NEWTON_SCHULZ_STEPS:
                gram = factor @ gram @ factor
        for index, transform in zip(indices, transforms, strict=True):
            result = transform @ wide[index]
            results[index] = result if wide[index] is matrices[index] else result.T
    return results


class MuonAdamW(torch.optim.AdamW):
    """Muon for the groups with `orthogonalize`, and fused AdamW for the others."""

    found_inf: Tensor  # 1 skips the step

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        members = [
            (parameter, group)
            for group in self.param_groups
            if group["orthogonalize"]
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        if members:
            self._step_matrices(members)
        super().step()

    def _step_matrices(self, members: list[tuple[Any, dict[str, Any]]]) -> None:
        is_finite, directions = self.found_inf == 0, []
        for parameter, group in members:
            state, momentum = self.state[parameter], group["betas"][0]
            if not state:
                # AdamW reads `step` from every state that it loads.
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))
            # A skipped step averages the momentum with itself.
            gradient = parameter.grad.where(is_finite, state["exp_avg"])
            state["exp_avg"].lerp_(gradient, 1 - momentum)
            directions.append(gradient.lerp(state["exp_avg"], momentum).flatten(1))  # Nesterov
            parameter.grad = None  # AdamW skips it
        for (parameter, group), update in zip(
            members, orthogonalize_matrices(directions), strict=True
        ):
            update = update.view_as(parameter) * (UPDATE_RMS * max(update.shape) ** 0.5)
            update.add_(parameter, alpha=group["weight_decay"])
            parameter.addcmul_(update, group["lr"] * is_finite, value=-1)
