"""The model file: ONNX, with everything that is needed to run it in its metadata.

A third-party detector has no such metadata, so its adapter supplies the same fields.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kd_vision.runtime.adapters.base import Adapter
from kd_vision.runtime.adapters.class_lists import (
    ClassNameSource,
    read_class_names,
    resolve_class_names,
)
from kd_vision.runtime.adapters.factory import create_adapter
from kd_vision.runtime.adapters.native import NativeAdapter
from kd_vision.runtime.adapters.serialized_graph import list_initializers
from kd_vision.runtime.preprocessing import PAD_VALUE, SIZE_STEP
from kd_vision.runtime.provenance import Provenance
from kd_vision.runtime.providers import read_metadata
from kd_vision.utils.errors import UserError, get_first_line
from kd_vision.utils.format_version import check_format_version
from kd_vision.utils.paths import get_bundled_directory

FORMAT_VERSION = 1
METADATA_KEY = "kd_vision"
CHECKSUM_KEY = "kd_vision_sha256"
BLANK_CHECKSUM = "sha256:" + "0" * 64
CPU_FILE = "model.onnx"
GPU_FILE = "model-fp16.onnx"
MAX_BYTES = 2**30
INPUT = "image"
OUTPUTS = ("boxes", "scores", "logits")
PREPROCESSING = {
    "layout": "NHWC",
    "type": "uint8",
    "channels": "BGRX",
    "resize": "bilinear, keeping the aspect ratio, padded right and below",
    "pad_value": PAD_VALUE,
    "size_step": SIZE_STEP,
}


@dataclass(frozen=True)
class ModelInfo:
    classes: list[str]
    size: int  # the default among `sizes`
    sizes: list[int]  # ascending; each has its own routers and state matrices
    score_thresholds: list[float]  # one per size
    precision: str
    origin: Provenance = field(default_factory=Provenance)
    nms_iou: float = 0.6
    preprocessing: dict[str, Any] = field(default_factory=PREPROCESSING.copy)
    format_version: int = FORMAT_VERSION

    def get_score_threshold(self, size: int) -> float:
        """Return the nearest size's threshold. A tie goes to the smaller size, as in the graph."""
        distances = [abs(offered - size) for offered in self.sizes]
        return self.score_thresholds[distances.index(min(distances))]

    def to_metadata(self) -> dict[str, str]:
        """Return the ONNX metadata, with a placeholder for `embed_checksum`."""
        return {METADATA_KEY: json.dumps(asdict(self)), CHECKSUM_KEY: BLANK_CHECKSUM}


@dataclass(frozen=True)
class ModelFile:
    path: Path
    content: bytes = field(repr=False)  # the graph to run
    info: ModelInfo
    checksum: str
    adapter: Adapter
    file_bytes: int
    requested_names: list[str] = field(default_factory=list)  # the caller's `class_names`


def embed_checksum(content: bytes) -> bytes:
    """Write a serialized model's checksum into it, since ONNX does not detect corrupt weights."""
    checksum = "sha256:" + hashlib.sha256(content).hexdigest()
    return content.replace(BLANK_CHECKSUM.encode(), checksum.encode())


def find_model(model: str | Path | None, provider: str = "cpu") -> Path:
    """Resolve `model` to a file. For a directory, choose the file that suits `provider`."""
    # pathlib's methods raise for an unknown `~user` and for a name that is too long.
    path = Path(os.path.expanduser(model)) if model else get_bundled_directory("models")  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110
        raise UserError(f"the model {path} does not exist")
    if not path.is_dir():
        return path
    for name in (CPU_FILE, GPU_FILE) if provider == "cpu" else (GPU_FILE, CPU_FILE):
        if (path / name).is_file():
            return path / name
    raise UserError(f"the directory {path} contains no {CPU_FILE}: has its training finished?")


def load_model_for_provider(
    model: str | Path | None, provider: str, class_names: ClassNameSource = None
) -> ModelFile:
    """For a GPU, replace the uint8 file, which TensorRT cannot build, by its export's GPU file."""
    loaded = load_model(find_model(model, provider), class_names)
    if provider == "cpu" or not loaded.info.precision.startswith("INT8"):
        return loaded
    gpu_path = loaded.path.with_name(f"{loaded.path.stem}-fp16.onnx")
    if gpu_path.is_file():
        gpu_model = load_model(gpu_path)
        keys = ("classes", "sizes", "score_thresholds")
        if all(getattr(gpu_model.info, key) == getattr(loaded.info, key) for key in keys):
            return gpu_model
    raise UserError(
        f"provider {provider} cannot run the INT8 file {loaded.path}: "
        f"copy {GPU_FILE} of the same run to {gpu_path}, or use provider cpu"
    )


def load_model(path: Path, class_names: ClassNameSource = None) -> ModelFile:
    """`class_names` names the classes of a third-party detector."""
    requested_names = read_class_names(class_names)
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UserError(f"the model {path} is not a file of at most {MAX_BYTES >> 20} MB")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the model {path}: {error.strerror}") from error
    _reject_external_data(path, content)
    try:
        metadata = read_metadata(content)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise UserError(f"{_describe_corruption(path)} ({get_first_line(error)})") from error
    if METADATA_KEY not in metadata:
        return _load_third_party_model(path, content, requested_names)
    model = _load_native_model(path, content, metadata)
    # A node keeps its `class_names` when a student replaces the detector that taught it.
    if requested_names and not set(model.info.classes) <= set(requested_names):
        raise UserError(
            f"the model {path} stores its own class names, which class_names cannot change: "
            f"{', '.join(model.info.classes)}"
        )
    return model


def _describe_corruption(path: Path) -> str:
    return f"the model {path} is corrupt, or is not ONNX: copy it again, or export it to ONNX"


def _reject_external_data(path: Path, content: bytes) -> None:
    initializers = []
    with suppress(ValueError):  # ONNX Runtime reports a file that cannot be parsed
        initializers = list_initializers(content)
    if any(initializer.is_external for initializer in initializers):
        raise UserError(
            f"the model {path} keeps its weights in another file: merge them with "
            f"onnx.save(onnx.load({path.name!r}), 'merged.onnx')"
        )


def _load_third_party_model(path: Path, content: bytes, requested_names: list[str]) -> ModelFile:
    try:
        adapter = create_adapter(content)
        names = resolve_class_names(requested_names, adapter.stored_names, adapter.class_count)
    except UserError as error:
        raise UserError(f"cannot use the model {path}: {error}") from error
    info = ModelInfo(
        classes=adapter.assign_names(names),
        size=adapter.size,
        sizes=[adapter.size],
        score_thresholds=[adapter.score_threshold],
        precision=adapter.precision,
        nms_iou=adapter.nms_iou or 1,
        preprocessing=asdict(adapter.input_format),
    )
    checksum = hashlib.sha256(content + json.dumps(names).encode()).hexdigest()
    return ModelFile(path, adapter.content, info, checksum, adapter, len(content), requested_names)


def _load_native_model(path: Path, content: bytes, metadata: dict[str, str]) -> ModelFile:
    try:
        fields = json.loads(metadata[METADATA_KEY])
        version = int(fields["format_version"])
        checksum = metadata[CHECKSUM_KEY]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(_describe_corruption(path)) from error
    check_format_version(f"the model {path}", version, FORMAT_VERSION)
    if (
        not checksum
        or embed_checksum(content.replace(checksum.encode(), BLANK_CHECKSUM.encode())) != content
    ):
        raise UserError(f"the model {path} is corrupt: its checksum differs. Copy it again")
    info = ModelInfo(**fields)
    adapter = NativeAdapter(INPUT, OUTPUTS, info.nms_iou)
    return ModelFile(path, content, info, checksum.removeprefix("sha256:"), adapter, len(content))
