"""The base class of Hugging Face teachers: loading, preprocessing and box decoding."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kd_vision.training.teachers.base import Teacher
from kd_vision.training.utils.device import has_fast_bfloat16, select_device
from kd_vision.utils.array_types import Image
from kd_vision.utils.errors import UserError, get_first_line

LONG_SIDE_LIMIT = 1333  # the longest side that variable-size detectors are trained on


def load_pretrained(name: str, loader: str) -> Any:
    import transformers  # imported late: it takes seconds

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # missing or corrupt files raise many error types
        raise UserError(f"cannot load the teacher {name}: {get_first_line(error)}") from error


class HuggingFaceTeacher(Teacher):
    """The weights are loaded on first use."""

    loader: str

    def __init__(self, name: str, config: Any, short_side: int) -> None:
        self.name, self._config, self._short_side = name, config, short_side
        self._device = select_device()
        self._dtype = torch.bfloat16 if has_fast_bfloat16(self._device) else torch.float32

    @cached_property
    def network(self) -> Any:
        return load_pretrained(self.name, self.loader).float().eval()

    @cached_property
    def _processor(self) -> Any:
        return load_pretrained(self.name, "AutoImageProcessor")

    @cached_property
    def _size(self) -> dict[str, int]:
        processor_size: Mapping[str, int] = {
            k: v for k, v in dict(self._processor.size).items() if v
        }
        if "shortest_edge" in processor_size:
            return {"shortest_edge": self._short_side, "longest_edge": LONG_SIDE_LIMIT}
        return dict(processor_size)

    @cached_property
    def _pad_size(self) -> dict[str, int]:
        """The fixed input size of a model that was trained with padding, or else empty."""
        processor = self._processor
        if "max_height" not in self._size or not getattr(processor, "do_pad", False):
            return {}
        return {k: v for k, v in dict(getattr(processor, "pad_size", None) or {}).items() if v}

    @property
    def _pads_to_square(self) -> bool:
        """OWLv2 pads to a square, and normalizes boxes by it."""
        return bool(self._config.model_type == "owlv2")

    @property
    def preprocessing(self) -> list[Any]:
        processor = self._processor
        normalization_flag = [] if getattr(processor, "do_normalize", True) else ["not normalised"]
        padding = [self._pad_size] if self._pad_size else []
        return [
            self._size,
            processor.image_mean,
            processor.image_std,
            *normalization_flag,
            *padding,
        ]

    def get_resize_scale(self, width: int, height: int) -> tuple[float, float]:
        size = self._size
        if "shortest_edge" in size:
            scale = min(self._short_side / min(width, height), LONG_SIDE_LIMIT / max(width, height))
            return scale, scale
        x, y = (
            size.get(side, size.get(f"max_{side}", 0)) / length
            for side, length in (("width", width), ("height", height))
        )
        return (x, y) if "width" in size and not self._pads_to_square else (min(x, y),) * 2

    def _preprocess(self, image: Image) -> dict[str, Tensor]:
        return {name: x.to(self._device) for name, x in self._run_processor(image).items()}

    def _run_processor(self, image: Image, **options: bool) -> dict[str, Tensor]:
        """Return `pixel_values`, and `pixel_mask` if the input is padded to `_pad_size`."""
        if getattr(self._processor, "do_pad", False):
            options["do_pad"] = self._pads_to_square or bool(self._pad_size)
        inputs = self._processor(
            np.ascontiguousarray(image[..., ::-1]),
            size=self._size,
            input_data_format="channels_last",
            return_tensors="pt",
            **options,
        )
        names = ["pixel_values", "pixel_mask"] if self._pad_size else ["pixel_values"]
        return {name: inputs[name] for name in names}

    def _decode_boxes(
        self, boxes: Tensor, image_size: tuple[int, int], coverage: tuple[float, float] = (1, 1)
    ) -> Tensor:
        """Convert centers and sizes, normalized by the padded input, to the image's pixels.

        `coverage` is the fraction of `_pad_size` that the image fills, in x and y.
        """
        centers, sizes = boxes.float().cpu().chunk(2, -1)
        sides = torch.tensor(image_size * 2)
        scale = sides.max() if self._pads_to_square else sides / torch.tensor(coverage * 2)
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], -1).clamp(min=0)
        return (corners * scale).minimum(sides)
