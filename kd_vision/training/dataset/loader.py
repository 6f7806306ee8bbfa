"""Loads batches, with worker processes where a GPU would otherwise wait for OpenCV."""

import os
from collections.abc import Generator, Iterable

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from kd_vision.training.dataset.batch import Batch, BatchSpec
from kd_vision.training.dataset.layout import LayoutSampler
from kd_vision.training.dataset.renderers import HostRenderer, Renderer

MAX_WORKERS = 16


def choose_worker_count(requested: int | None, device: torch.device) -> int:
    """On a CPU, the default is no workers, which leaves the cores to the network."""
    if requested is not None or device.type == "cpu":
        return requested or 0
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(cores - 1, 1), MAX_WORKERS)


class BatchDataset(Dataset[Batch]):
    """Its batches are on the host. `renderer.render_on_device` completes them."""

    def __init__(self, sampler: LayoutSampler, renderer: Renderer) -> None:
        self._sampler, self.renderer = sampler, renderer

    def __getitem__(self, spec: BatchSpec) -> Batch:
        return self.renderer.render_on_host(self._sampler.sample_batch(spec))


def _identity(item: object) -> object:
    return item


def load_batches(
    dataset: BatchDataset, specs: Iterable[BatchSpec], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    """Yield batches in the order of `specs`. Only rendering on the host uses `workers`."""
    if not workers or not isinstance(dataset.renderer, HostRenderer):
        yield from map(dataset.__getitem__, specs)
        return
    cv2.setNumThreads(1)  # the workers use all cores, and a fork loses OpenCV's threads
    dataset.renderer.preload_images()
    yield from DataLoader(
        dataset,
        batch_size=None,
        sampler=specs,
        num_workers=workers,
        collate_fn=_identity,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
