"""Recovers the backbone's early layers after pruning, since most runs keep them frozen."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from kd_vision.compression.pruning.channel_groups import extract_early_stage
from kd_vision.compression.pruning.surgery import forward_pre_hooks
from kd_vision.student.backbone import get_early_layers
from kd_vision.student.network import Student

TILE_SIZE = 64  # pixels: the early layers have a small receptive field
TILES_PER_BATCH = 256
TILES_PER_STEP = 16
RELATIVE_LEARNING_RATE = (
    0.03  # of each tensor's standard deviation: fused batch norms make their scales differ
)
WARM_UP_STEPS = 10


@contextmanager
def refit_early_layers(student: Student, steps: int) -> Iterator[None]:
    """If the block prunes the early layers, fit them to their previous output on its inputs."""
    before = copy.deepcopy(extract_early_stage(student))
    generator, tiles = torch.Generator().manual_seed(0), []

    def hook(_: nn.Module, pixels: Tensor) -> None:
        if pixels.requires_grad:  # a probe batch, not the cost model's zeros
            all_tiles = (
                pixels.detach().unfold(2, TILE_SIZE, TILE_SIZE).unfold(3, TILE_SIZE, TILE_SIZE)
            )
            all_tiles = all_tiles.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
            tiles.append(
                all_tiles[torch.randperm(len(all_tiles), generator=generator)[:TILES_PER_BATCH]]
            )

    with forward_pre_hooks(get_early_layers(student.backbone)[:1], hook):
        yield
    after = extract_early_stage(student)
    if [p.shape for p in after.parameters()] != [p.shape for p in before.parameters()]:
        _fit_stage(after, before, torch.cat(tiles).float(), steps, generator)


def _fit_stage(
    stage: nn.Module, reference: nn.Module, tiles: Tensor, steps: int, generator: torch.Generator
) -> None:
    tiles = tiles.contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        targets = torch.cat([reference(batch) for batch in tiles.split(TILES_PER_STEP)])
    parameters = {name: p.detach().clone().requires_grad_() for name, p in stage.named_parameters()}
    groups = [
        {"params": [p], "lr": RELATIVE_LEARNING_RATE * float(p.detach().std())}
        for p in parameters.values()
    ]
    optimizer = torch.optim.Adam(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / max(steps, 1))
    )
    for rows in torch.randint(len(tiles), (steps, TILES_PER_STEP), generator=generator):
        optimizer.zero_grad()
        output = torch.func.functional_call(stage, parameters, tiles[rows])
        functional.mse_loss(output, targets[rows]).backward()
        optimizer.step()
        scheduler.step()
    stage.load_state_dict(parameters, strict=False)
