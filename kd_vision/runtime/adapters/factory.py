"""Recognizes the family of a third-party ONNX detector."""

from kd_vision.runtime.adapters.probe import probe_graph
from kd_vision.runtime.adapters.rf_detr import RfDetrAdapter
from kd_vision.runtime.adapters.rt_detr import RtDetrAdapter
from kd_vision.runtime.adapters.third_party import ThirdPartyAdapter
from kd_vision.runtime.adapters.ultralytics import (
    EndToEndAdapter,
    UltralyticsRtDetrAdapter,
    YoloV5Adapter,
    YoloV8Adapter,
)
from kd_vision.runtime.adapters.yolox import YoloxAdapter
from kd_vision.utils.errors import UserError

# The first match wins. Names and metadata are more specific than shapes.
ADAPTERS: tuple[type[ThirdPartyAdapter], ...] = (
    RtDetrAdapter,
    RfDetrAdapter,
    UltralyticsRtDetrAdapter,
    YoloV5Adapter,
    YoloV8Adapter,
    YoloxAdapter,
    EndToEndAdapter,
)
SUPPORTED_FAMILIES = "kd_vision, Ultralytics, YOLOX, RT-DETR, D-FINE or RF-DETR"


def create_adapter(content: bytes) -> ThirdPartyAdapter:
    probe = probe_graph(content)
    if (task := probe.metadata.get("task", "detect")) != "detect":
        raise UserError(f"its task is {task}, not detect: it has {probe.signature}")
    for adapter_type in ADAPTERS:
        if adapter_type.recognize(probe):
            return adapter_type(probe)
    raise UserError(f"it is not a detector from {SUPPORTED_FAMILIES}: it has {probe.signature}")
