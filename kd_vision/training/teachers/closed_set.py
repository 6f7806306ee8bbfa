"""Detectors with a fixed class list: DETR, RT-DETR, D-FINE, YOLOS and related models."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kd_vision.student.fusion import fuse_batch_norms
from kd_vision.training.teachers.base import (
    DeferredEntry,
    TeacherInput,
    TeacherOutput,
    get_image_size,
)
from kd_vision.training.teachers.hugging_face import HuggingFaceTeacher
from kd_vision.training.teachers.padding import (
    create_pixel_mask,
    is_plain_resnet,
    mask_padding,
    pad_to_bucket,
)
from kd_vision.training.utils.device import copy_to_host
from kd_vision.utils.array_types import Image
from kd_vision.utils.errors import UserError

SOFTMAX_FAMILIES = ("detr", "table-transformer", "yolos")
# COCO has 91 category ids. These have no annotations, but models still list them.
COCO_ID_COUNT, UNUSED_COCO_IDS = 91, (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
TEACHER_FEATURE_STRIDE = 32
MAX_BATCH_SIZE, GPU_BYTES_PER_IMAGE = 64, 2**30
# Without cuDNN's, which builds a plan for each sequence length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ClosedSetTeacher(HuggingFaceTeacher):
    loader = "AutoModelForObjectDetection"

    def __init__(self, name: str, config: Any, short_side: int) -> None:
        super().__init__(name, config, short_side)
        self.softmax = config.model_type in SOFTMAX_FAMILIES
        self.classes = [config.id2label.get(i, "") for i in range(config.num_labels)]
        if len(self.classes) == COCO_ID_COUNT and self.classes[1] == "person":
            self.classes = ["" if i in UNUSED_COCO_IDS else n for i, n in enumerate(self.classes)]
        # The other families refine boxes iteratively, which loses precision in bfloat16.
        if config.model_type != "detr":
            self._dtype = torch.float32
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
            self.batch_size = min(memory // GPU_BYTES_PER_IMAGE or 1, MAX_BATCH_SIZE)

    @cached_property
    def _model(self) -> Any:
        model = copy.deepcopy(self.network)
        if self._config.model_type != "detr":
            return model.to(self._device)
        fuse_batch_norms(model)
        model.to(self._device, self._dtype, memory_format=torch.channels_last)
        # In bfloat16, box corners would be off by pixels, so the output heads run in float32.
        for head in (model.bbox_predictor, model.class_labels_classifier):
            head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        return model

    @property
    def _uses_buckets(self) -> bool:
        """Whether batches are padded to a few shapes. DETR's transformer masks the padding."""
        if self.batch_size == 1 or self._config.model_type != "detr":
            return False
        return "shortest_edge" in self._size and is_plain_resnet(self._config.backbone_config)

    def __call__(self, image: Image) -> TeacherOutput:
        (create_entry,) = self._encode_inputs([self._resize_image(image)], is_bucket=False)
        return create_entry()

    def preprocess_image(self, image: Image) -> TeacherInput:
        resized = self._resize_image(image)
        if not self._uses_buckets:
            return resized
        return resized._replace(pixels=pad_to_bucket(torch.from_numpy(resized.pixels)).numpy())

    def encode_batch(self, inputs: Sequence[TeacherInput]) -> list[DeferredEntry]:
        # A smaller batch would be another shape for cuDNN.
        repeats = [inputs[0]] * (self.batch_size - len(inputs)) if self._uses_buckets else []
        return self._encode_inputs([*inputs, *repeats], self._uses_buckets)[: len(inputs)]

    def _resize_image(self, image: Image) -> TeacherInput:
        """The pixels are (3, height, width) uint8, a quarter of the bytes of normalized ones."""
        inputs = self._run_processor(image, do_rescale=False, do_normalize=False)
        pixels = inputs["pixel_values"][0].numpy()
        height, width = pixels.shape[1:]
        if (mask := inputs.get("pixel_mask")) is not None:
            height, width = int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
        return TeacherInput(pixels, get_image_size(image), (width, height))

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Apply the steps of the processor that `_resize_image` leaves out."""
        processor = self._processor
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        if not processor.do_normalize:
            return pixels.float().mul_(scale)
        mean, std = (
            torch.tensor(values, device=pixels.device).view(-1, 1, 1) * (1 / scale)
            for values in (processor.image_mean, processor.image_std)
        )
        return (pixels - mean).div_(std)

    @torch.no_grad()
    def _encode_inputs(
        self, inputs: Sequence[TeacherInput], is_bucket: bool
    ) -> list[DeferredEntry]:
        pixels = torch.stack([torch.from_numpy(item.pixels) for item in inputs]).to(self._device)
        pixels, pixel_mask = self._normalize_pixels(pixels), None
        if is_bucket or self._pad_size:
            pixel_mask = create_pixel_mask(pixels, [item.content_size for item in inputs])
            pixels *= pixel_mask[:, None]
        pixels = pixels.to(self._dtype, memory_format=torch.channels_last)
        output, feature_maps = self._run_model(pixels, pixel_mask, is_bucket)
        logits, states = output.logits, output.get("last_hidden_state")
        if states is None or logits.shape[-1] != len(self.classes) + self.softmax:
            raise UserError(f"the teacher {self.name} does not give a row of classes per object")
        # In YOLOS, the detection tokens follow the image tokens.
        features = states[:, -logits.shape[1] :]
        columns = copy_to_host([output.pred_boxes, logits, features, feature_maps])
        return [partial(self._create_entry, *row) for row in zip(inputs, *columns, strict=True)]

    def _run_model(
        self, pixels: Tensor, pixel_mask: Tensor | None, is_bucket: bool
    ) -> tuple[Any, Tensor]:
        """Return the output, and (batch, rows, columns, width) feature maps, which may be empty.

        They come from the last convolution at stride 32, which feeds the transformer.
        """
        grid = tuple(math.ceil(side / TEACHER_FEATURE_STRIDE) for side in pixels.shape[2:])
        feature_maps = pixels.new_zeros(len(pixels), 0, 0, 0)

        def keep_feature_maps(_: nn.Module, __: Any, output: Tensor) -> None:
            nonlocal feature_maps
            if output.shape[2:] == grid:
                feature_maps = output.permute(0, 2, 3, 1)

        with ExitStack() as stack, sdpa_kernel(ATTENTION_BACKENDS):
            for layer in self._model.modules():
                if isinstance(layer, nn.Conv2d):
                    stack.enter_context(layer.register_forward_hook(keep_feature_maps))
            mask = {}
            if pixel_mask is not None and self._config.model_type != "yolos":
                mask["pixel_mask"] = pixel_mask.long()
                if is_bucket:
                    stack.enter_context(mask_padding(self._model, pixel_mask))
            output = self._model(pixel_values=pixels, **mask)
        return output, feature_maps

    def _create_entry(
        self,
        teacher_input: TeacherInput,
        boxes: Tensor,
        logits: Tensor,
        features: Tensor,
        feature_map: Tensor,
    ) -> TeacherOutput:
        pixels, image_size, (width, height) = teacher_input
        coverage = (width / pixels.shape[2], height / pixels.shape[1]) if self._pad_size else (1, 1)
        boxes = self._decode_boxes(boxes, image_size, coverage)
        # The map must cover the image, and not its padding.
        rows, columns = (math.ceil(side / TEACHER_FEATURE_STRIDE) for side in (height, width))
        return replace(
            self._create_output(boxes, logits, features),
            feature_map=feature_map[:rows, :columns].half().contiguous().numpy(),
        )
