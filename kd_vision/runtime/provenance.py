"""How a model was made: the schema of the `origin` field in a model file's metadata.

The keys are part of model file format 1.
"""

from typing import Any, TypedDict


class CompressionStage(TypedDict):
    """The network after one compression step. Lists have an entry per stride."""

    stage: str
    parameters: float
    work: float  # estimated compute cost per input pixel
    heads: list[int]
    channels: list[int]
    state_sparsity: float


class StoredScore(TypedDict):
    ap: float
    ap50: float
    images: int
    ap_per_class: dict[str, float]
    unscored_classes: list[str]
    on: str  # describes the evaluation images


class ExportInputs(TypedDict):
    """The inputs of the `export` command."""

    weights: str
    data: list[str]
    images: int  # used for calibration


class Provenance(TypedDict, total=False):
    """The training keys are absent if the model was exported from a bare weights file."""

    kd_vision: str
    synonyms: list[str]
    stages: list[CompressionStage]
    export: ExportInputs
    # Measured on the CPU file only.
    int8_cost: dict[str, float]  # AP lost against FP32, per precision that was tried
    score: StoredScore | None
    # Training.
    data: list[str]
    topics: list[str]
    images: int
    teacher: str | None
    model_labelled: bool
    init: str
    trunk: str
    steps: int
    minutes: float
    small_objects: bool
    object_size: float  # the median sqrt(area) of the training boxes, in input pixels
    frame_scale: float  # input pixels per pixel of the median training frame
    settings: dict[str, Any]
