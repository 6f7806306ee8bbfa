"""The student detector: backbone, neck and dense head."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kd_vision.student.architecture import Architecture
from kd_vision.student.backbone import STRIDES, create_backbone
from kd_vision.student.depthwise import replace_depthwise_convolutions
from kd_vision.student.mixer import to_tokens
from kd_vision.student.neck import NeckLevel

PRIOR_SCORE = 0.001  # a new class's initial score at every anchor


class Prediction(NamedTuple):
    """A row per anchor point: the levels in stride order, each in row-major order."""

    boxes: Tensor  # (batch, anchors, 4)
    logits: Tensor  # (batch, anchors, classes)
    features: Tensor  # (batch, anchors, head_width)
    anchor_points: Tensor  # (anchors, 2): x, y
    strides: Tensor  # (anchors,)


class Student(nn.Module):
    sizes: Tensor  # the input sizes that have their own routers and state matrices

    def __init__(
        self, architecture: Architecture, classes: Sequence[str], pretrained: bool
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.classes = list(classes)
        self.training_size: int | None = None  # the one of `sizes` that the shared layers saw
        self.register_buffer("sizes", torch.zeros(1, dtype=torch.int64))
        self.backbone = create_backbone(architecture.backbone, pretrained)
        inputs = self.backbone.feature_info.channels()
        self.neck = nn.ModuleList(
            NeckLevel(i, width, architecture) for i, width in enumerate(inputs)
        )
        replace_depthwise_convolutions(self)
        # The levels share these two layers, so objects of every size train them.
        self.classifier = create_classifier(architecture.head_width, len(classes))
        self.regressor = nn.Linear(architecture.head_width, 4)
        nn.init.normal_(self.regressor.weight, std=0.01)
        nn.init.constant_(self.regressor.bias, 1.0)

    @property
    def levels(self) -> list[NeckLevel]:
        return [level for level in self.neck if isinstance(level, NeckLevel)]

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the levels."""
        return STRIDES[-len(self.neck) :]

    def remove_finest_level(self) -> None:
        del self.neck[0]
        self.levels[0].bottom_up = None

    def find_nearest_size(self, long_side: int | Tensor) -> Tensor:
        """Return an index into `sizes`. A tie goes to the smaller size."""
        return (self.sizes - long_side).abs().argmin()

    def set_input_sizes(self, sizes: Sequence[int]) -> None:
        """Give each size a copy of the nearest existing size's routers and state matrices."""
        index = torch.stack([self.find_nearest_size(size) for size in sizes])
        for module in self.get_per_size_modules():
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(parameter.detach()[index]))
            for name, buffer in list(module.named_buffers()):
                setattr(module, name, buffer[index])
        self.sizes = torch.tensor(sizes, device=self.sizes.device)

    def get_per_size_modules(self) -> list[nn.Module]:
        return [part for level in self.levels for part in (level.router, level.mixer.state_matrix)]

    def get_running_statistics(self) -> list[Tensor]:
        """Return the tensors that a forward pass updates in training mode."""
        means = [buffer for buffer in self.buffers() if buffer.is_floating_point()]
        return [*means, *(level.router.squeeze_bias.data for level in self.levels)]

    def compute_head_features(self, pixels: Tensor, size_index: int | Tensor) -> list[Tensor]:
        """Return (batch, head_width, h, w) at each stride."""
        features, x = self.backbone(pixels)[-len(self.neck) :], None
        routed: list[Tensor] = []
        for index, level in reversed(list(enumerate(self.levels))):
            x = level(features[index], x, size_index)
            routed.insert(0, x)
        # The top-down path above carries semantics. This bottom-up path carries localization.
        feature_maps = []
        for level, level_features in zip(self.levels, routed, strict=True):
            x = level_features if level.bottom_up is None else level.bottom_up(x, level_features)
            feature_maps.append(level.head_tower(x if level.refine is None else level.refine(x, x)))
        return feature_maps

    def forward(self, pixels: Tensor, size_index: int | Tensor | None = None) -> Prediction:
        """`pixels` is (batch, 3, height, width) from `normalize_frames`, with sides divisible by
        32.
        """
        if size_index is None:
            height, width = torch._shape_as_tensor(pixels)[2:].unbind()  # dynamic in an export
            size_index = self.find_nearest_size(torch.maximum(height, width))
        feature_maps = self.compute_head_features(pixels, size_index)
        features = torch.cat([to_tokens(feature_map) for feature_map in feature_maps], 1)
        anchors = torch.cat(
            [
                _create_anchors(m, stride)
                for m, stride in zip(feature_maps, self.strides, strict=True)
            ]
        )
        anchor_points, strides = anchors[:, :2], anchors[:, 2:]
        logits = _apply_per_anchor(self.classifier, feature_maps)
        with torch.autocast(pixels.device.type, enabled=False):
            log_distances = _apply_per_anchor(self.regressor, [m.float() for m in feature_maps])
            edge_distances = log_distances.clamp(max=6).exp()
        # Distances start half a stride behind the anchor point, so a box may be smaller than a
        # stride.
        signed_strides = torch.cat([-strides, -strides, strides, strides], 1)
        boxes = edge_distances * signed_strides + (anchor_points.repeat(1, 2) - signed_strides / 2)
        return Prediction(boxes, logits, features, anchor_points, strides[:, 0])


def create_classifier(width: int, classes: int) -> nn.Linear:
    classifier = nn.Linear(width, max(1, classes))  # a bare backbone has no classes yet
    nn.init.normal_(classifier.weight, std=0.01)
    nn.init.constant_(classifier.bias, math.log(PRIOR_SCORE / (1 - PRIOR_SCORE)))
    return classifier


def _apply_per_anchor(layer: nn.Linear, feature_maps: Sequence[Tensor]) -> Tensor:
    """Return (batch, anchors, outputs). Applied per level as a 2D product, it stays in INT8."""
    outputs = (layer(to_tokens(feature_map).flatten(0, 1)) for feature_map in feature_maps)
    return torch.cat(
        [out.reshape(len(feature_maps[0]), -1, layer.out_features) for out in outputs], 1
    )


def _create_anchors(feature_map: Tensor, stride: int) -> Tensor:
    """Return (h * w, 3): each anchor point's x and y, and its stride."""
    rows, columns = (torch.arange(n, device=feature_map.device) for n in feature_map.shape[2:])
    y, x = torch.meshgrid(rows.float() + 0.5, columns.float() + 0.5, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], -1).reshape(-1, 3) * stride
