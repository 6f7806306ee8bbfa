"""The settings of `train`, `label` and `export`, each declared once for flags and YAML keys.

A module depends on the narrowest group that it needs, and a command's config inherits its groups.
Field names are public: they are the flags, the YAML keys and the keys of `run.json`.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kd_vision.runtime.preprocessing import SIZE_RANGE, SIZE_STEP, check_size
from kd_vision.student.architecture import Architecture

DEFAULT_MINUTES = 30.0
DEFAULT_SIZE = 416
MAX_CALIBRATION_IMAGES = 1000
DEFAULT_MAP_WEIGHT = 8.0
MIN_CLASS_SCORE = 0.005


def _expand_path(path: Any) -> Any:
    if path == "":
        raise ValueError("a path must not be empty")
    return os.path.expanduser(path) if isinstance(path, str) else path  # noqa: PTH111


Size = Annotated[int, AfterValidator(check_size)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Width = Annotated[int, Field(ge=16, le=1024, multiple_of=16)]
Name = Annotated[str, Field(min_length=1)]
# No shell expands `~` in a YAML file.
NameOrPath = Annotated[Name, AfterValidator(os.path.expanduser)]
UserPath = Annotated[Path, BeforeValidator(_expand_path)]


def split_assignment(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE`. Both parts are empty if `text` has no `=`."""
    name, separator, value = text.partition("=")
    return (name.strip(), value.strip()) if separator else ("", "")


def _check_prompt(text: str) -> str:
    if not all(split_assignment(text)):
        raise ValueError(f"prompts must be written as NAME=TEXT, not {text!r}")
    return text


def _check_class_score(text: str) -> str:
    name, score = split_assignment(text)
    with suppress(ValueError):
        if name and MIN_CLASS_SCORE <= float(score) < 1:
            return text
    raise ValueError(
        f"class_scores must be written as NAME=SCORE, with a score of at least {MIN_CLASS_SCORE} "
        f"and below 1, not {text!r}"
    )


def _declare(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def resolve_input_sizes(size: int, additional_sizes: Sequence[int]) -> list[int]:
    """Return the sizes of a model file. By default, `size` has one neighbor on each side."""
    steps = size / SIZE_STEP
    neighbors = [SIZE_STEP * int(steps * 0.8), SIZE_STEP * -int(-steps * 1.2 // 1)]
    low, high = SIZE_RANGE
    return sorted({size, *(additional_sizes or (s for s in neighbors if low <= s <= high))})


class Config(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True
    )


class SynonymConfig(Config):
    synonyms: list[str] = _declare([], "Names of the same class, as in `lorry=truck`.")


class SourceConfig(SynonymConfig):
    data: list[UserPath] = _declare(..., "Bags, videos, images or labelled sets.", min_length=1)
    output: UserPath = _declare(..., "The output directory. `train` resumes a run that is in it.")
    topics: list[Name] = _declare([], "Image topics to read from bags. By default, every camera.")
    max_frames: int = _declare(1500, "Maximum total number of unlabelled frames.", ge=2)


class TeacherConfig(SynonymConfig):
    classes: list[Name] = _declare(
        [],
        "Classes to detect. By default, the labelled ones, or else all that the teacher detects.",
    )
    prompts: list[Annotated[str, AfterValidator(_check_prompt)]] = _declare(
        [], "Texts for the prompted teacher, as in `pallet='wooden pallet'`. A name may repeat."
    )
    teacher: NameOrPath = _declare(
        "facebook/detr-resnet-50",
        "A Hugging Face detector, a third-party ONNX detector, a run directory, or `none`.",
    )
    teacher_class_names: list[Name] = _declare(
        [], "An ONNX teacher's classes in the order of their ids, or a .txt file of them."
    )
    prompted_teacher: NameOrPath = _declare(
        "google/owlvit-base-patch32",
        "Open-vocabulary teacher for classes that have no labels and no other teacher, or `none`.",
    )
    example_teacher: Literal["auto", "embeddings", "student", "none"] = _declare(
        "auto",
        "How labelled images teach a class that no teacher has: `embeddings` (a classifier on the "
        "prompted teacher's), `student`, `auto` (the better in cross-validation), or `none`.",
    )
    teacher_size: int = _declare(
        480, "Short side of the teacher's input, if it accepts any size.", ge=32, le=1333
    )
    teacher_tiles: int | None = _declare(
        None, "Tiles along an unlabelled frame's long side. By default, by its size.", ge=1, le=8
    )
    teacher_flip: bool | None = _declare(
        None,
        "Also run the teacher on flipped unlabelled frames. By default, if they have no tiles.",
    )
    sure_score: float | None = _declare(
        None,
        "Positive threshold: teacher boxes above it become pseudo-labels. By default, per teacher.",
        ge=0.05,
        lt=1,
    )
    unsure_score: float | None = _declare(
        None,
        "Ignore threshold: the loss ignores boxes between the two. By default, per teacher.",
        ge=0.02,
        lt=1,
    )
    class_scores: list[Annotated[str, AfterValidator(_check_class_score)]] = _declare(
        [], "Positive thresholds of single classes, as in `pallet=0.05`. They override sure_score."
    )

    @model_validator(mode="after")
    def _check_teacher_class_names(self) -> "TeacherConfig":
        if self.teacher_class_names and not self.teacher.lower().endswith(".onnx"):
            raise ValueError(f"teacher_class_names needs an .onnx teacher, not {self.teacher}")
        return self

    @model_validator(mode="after")
    def _check_threshold_order(self) -> "TeacherConfig":
        if (self.unsure_score or 0) > (self.sure_score or 1):
            raise ValueError(
                f"unsure_score ({self.unsure_score}) must not exceed sure_score ({self.sure_score})"
            )
        return self


class SeedConfig(Config):
    seed: int = _declare(0, "Random seed. With `epochs`, it reproduces a run.", ge=0, lt=2**32)


class InputSizeConfig(Config):
    size: Size = _declare(
        DEFAULT_SIZE,
        "Long side of the input, a multiple of 32. Unless given, it grows for small objects.",
    )
    sizes: list[Size] = _declare(
        [], "Additional input sizes in the model file. By default, one below and one above."
    )

    @property
    def input_sizes(self) -> list[int]:
        return resolve_input_sizes(self.size, self.sizes)


class ModelFileConfig(SeedConfig):
    val: UserPath | None = _declare(None, "A labelled set for evaluation only.")
    cpu_int8: list[Literal["attention", "backbone"]] = _declare(
        ["attention", "backbone"], "INT8 parts of the CPU file. The others are FP32."
    )
    gpu_int8: list[Literal["attention"]] = _declare(
        [], "INT8 parts of the GPU file, for TensorRT. The others are FP16."
    )
    int8_loss: float = _declare(
        1.0, "AP that INT8 may cost the CPU file, beyond sampling error.", ge=0
    )
    calibration_images: int = _declare(
        MAX_CALIBRATION_IMAGES,
        "Maximum number of calibration images.",
        ge=1,
        le=MAX_CALIBRATION_IMAGES,
    )


class InitConfig(Config):
    init: NameOrPath = _declare(
        "shipped",
        "Initial weights: `shipped` (one of the next two, to suit the run), `shipped-pruned`, "
        "`shipped-dense`, `trunk` (the ImageNet backbone), a run directory, or a weights file.",
    )


class PruningConfig(Config):
    prune: bool = _declare(True, "Sparsify and prune dense initial weights during training.")
    sparsity: float = _declare(0.7, "Fraction of zeros in the state matrix blocks.", ge=0, le=0.8)
    channels_kept: list[Fraction] = _declare(
        [0.75, 0.6, 0.4],
        "Fraction of routed channels to keep, per level.",
        min_length=3,
        max_length=3,
    )
    parameters_kept: Fraction = _declare(0.365, "Prune to this fraction of the parameters.")
    work_kept: Fraction = _declare(0.6, "Prune to this fraction of the compute cost.")


class ModelConfig(PruningConfig, InitConfig):
    trunk: Name = _declare(Architecture.backbone, "With `--init trunk`: the timm backbone.")
    widths: list[Width] = _declare(
        list(Architecture.widths), "With `--init trunk`: neck channels.", min_length=3, max_length=3
    )
    heads: int = _declare(
        Architecture.heads, "With `--init trunk`: heads per mixer.", ge=2, le=32, multiple_of=2
    )
    head_width: Width = _declare(Architecture.head_width, "With `--init trunk`: head channels.")
    head_depth: int = _declare(
        Architecture.head_depth, "With `--init trunk`: head tower layers.", ge=1, le=8
    )


class LossConfig(InitConfig):
    temperature: float = _declare(2.0, "Temperature of the response loss.", gt=0)
    response_weight: float = _declare(0.3, "Weight of the response loss.", ge=0)
    contrastive_weight: float = _declare(0.25, "Weight of the contrastive loss.", ge=0)
    pair_weight: float = _declare(0.5, "Weight of its positive-pair term (lambda).", ge=0)
    map_weight: float | None = _declare(
        None, "Weight of the feature map loss. By default, 8 with `--init trunk`, else 0.", ge=0
    )
    hard_weight: float = _declare(1.0, "Weight of the classification loss.", ge=0)
    box_weight: float = _declare(8.0, "Weight of the box loss.", ge=0)

    @property
    def resolved_map_weight(self) -> float:
        """The feature map loss helps a bare backbone, and costs AP in a short fine-tuning run."""
        if self.map_weight is not None:
            return self.map_weight
        return DEFAULT_MAP_WEIGHT if self.init == "trunk" else 0


class OptimizerConfig(Config):
    optimiser: Literal["adamw", "muon", "sgd"] = _declare(
        "adamw", "Muon updates the weight matrices, beside AdamW. SGD uses Nesterov momentum 0.9."
    )
    trunk_rate: float | None = _declare(
        None, "Backbone learning rate scale. By default 0.16, or 0.7 if all classes are new.", ge=0
    )
    early_rate: float | None = _declare(
        None, "The same up to stride 8. By default 0, or 0.3 if all classes are new.", ge=0
    )
    weight_decay: float = _declare(0.02, "Weight decay of the convolution kernels.", ge=0)


class ScheduleConfig(InputSizeConfig):
    minutes: float | None = _declare(None, "Training time. 30, unless `epochs` is given.", gt=0)
    epochs: int | None = _declare(None, "Number of epochs, instead of `minutes`.", ge=1)
    learning_rate: float = _declare(2.5e-3, "Peak learning rate of the neck and head.", gt=0)
    mosaic: float = _declare(0.5, "Probability of a four-image mosaic.", ge=0, le=1)
    first_scale: Fraction = _declare(1.0, "Progressive resizing starts at this fraction of `size`.")

    @model_validator(mode="after")
    def _check_single_budget(self) -> "ScheduleConfig":
        if self.minutes and self.epochs:
            raise ValueError(f"give minutes ({self.minutes:g}) or epochs ({self.epochs}), not both")
        return self


class AugmentationConfig(InputSizeConfig, SeedConfig):
    batch_size: int = _declare(8, "Samples per step and process.", ge=2)
    zoom: float = _declare(1.0, "Exponent that widens the scale jitter range.", ge=0, le=3)
    rare_share: float = _declare(
        0.05, "Oversample classes that occur in a smaller fraction of the images.", ge=0, le=1
    )
    flip: bool = _declare(True, "Random horizontal flips. Disable if left and right matter.")
    large_size: Size | None = _declare(
        None, "Every fourth batch has this input size, so that the shared layers learn both."
    )
    image_memory: float = _declare(
        2.0, "Gigabytes of decoded images to cache, unless a GPU holds them all.", ge=0
    )

    @property
    def max_size(self) -> int:
        return max(*self.input_sizes, self.large_size or 0)


class TrainerConfig(PruningConfig, OptimizerConfig, LossConfig, AugmentationConfig, ScheduleConfig):
    workers: int | None = _declare(
        None, "Data loader processes. By default, none on a CPU.", ge=0, le=64
    )
    compile: bool = _declare(
        False, "Compile the step on a GPU. That takes minutes, and pays off in a long run."
    )
    checkpoint_seconds: float = _declare(20.0, "Seconds between checkpoints.", ge=0)


# Pydantic lists the fields of the last base class first, and --help follows that order.


class LabelConfig(TeacherConfig, SourceConfig):
    """The settings of `label`."""

    label_minutes: float = _declare(
        10.0, "Time limit of labelling. An explicit `max_frames` is labelled completely.", gt=0
    )
    sample_frames: int | None = _declare(
        None,
        "A class without a pseudo-label in this many frames is reported as missing. "
        "By default 100, or fewer if they need tiles.",
        ge=1,
    )


class ExportConfig(ModelFileConfig, SourceConfig):
    """The settings of `export`."""

    weights: UserPath = _declare(..., "A weights file, or a run directory.")
    output: UserPath = _declare(..., "The directory for model.onnx and model-fp16.onnx.")
    size: Size | None = _declare(None, "The default input size. By default, the stored one.")
    sizes: list[Size] = _declare(
        [], "Additional input sizes. By default, the stored ones, or else one below and one above."
    )
    seed: int = _declare(0, "Random seed for the choice of calibration images.", ge=0, lt=2**32)


class TrainConfig(ModelFileConfig, ModelConfig, TrainerConfig, LabelConfig):
    """The settings of `train`."""

    cudnn: bool = _declare(True, "Use cuDNN. Disable if a GPU runs out of memory while pruning.")
