"""Collective operations under `torchrun`. Without it, the world size is 1."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

# One process may label for hours longer than another. A dead process is detected at once.
COLLECTIVE_TIMEOUT = timedelta(days=7)

Item = TypeVar("Item")
Value = TypeVar("Value")


@contextmanager
def init_process_group() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl"
    # An optimizer would import this later, and its default arguments would then keep the group
    # alive. Gloo's threads would outlive the process group, and can abort the process at exit.
    import_module("torch.distributed.nn")
    dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_main_process() -> bool:
    """Only the main process logs, and reads and writes the run directory."""
    return get_rank() == 0


def all_gather_object(value: Value) -> list[Value]:
    """Return each process's value, by rank."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def shard_by_rank(items: Sequence[Value]) -> Sequence[Value]:
    return items[get_rank() :: get_world_size()]


def shard_indices(indices: Sequence[int]) -> list[int]:
    """Return this process's indices. An index has the same process in every subset."""
    return [index for index in indices if index % get_world_size() == get_rank()]


def map_indices(function: Callable[[int], Value], indices: Sequence[int]) -> list[Value]:
    """Each process maps its shard, and all receive every result in the order of `indices`."""
    parts = all_gather_object({index: function(index) for index in shard_indices(indices)})
    return [parts[index % get_world_size()][index] for index in indices]


def map_sharded(function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    return map_indices(lambda index: function(items[index]), range(len(items)))


def broadcast_object(value: Any) -> Any:
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values, 0)
    return values[0]


@torch.no_grad()
def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, bitwise equal in all of them."""
    if get_world_size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / get_world_size()
        dist.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        reshaped = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
        torch._foreach_copy_(list(tensors), reshaped)
