"""A student's weights as a safetensors file, dense or pruned."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from kd_vision.runtime.model_file import CPU_FILE, load_model
from kd_vision.student.architecture import Architecture
from kd_vision.student.backbone import STRIDES
from kd_vision.student.network import Student
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError, get_first_line
from kd_vision.utils.format_version import check_format_version

FORMAT_VERSION = 2
METADATA_KEY = "kd_vision"
DENSE_FILE, FINAL_FILE = "dense.safetensors", "final.safetensors"  # in a run directory
# Attribute names, and the names that format 1 stores for them.
STORED_NAMES = {
    "backbone": "trunk",
    "neck": "pyramid",
    "top_down": "from_above",
    "bottom_up": "from_below",
    "head_tower": "tower",
    "b_projection": "write",
    "c_projection": "read",
    "attention_projection": "focus",
}


def _get_stored_key(key: str) -> str:
    # Below `backbone`, the names are timm's.
    parts = key.split(".", 1 if key.startswith("backbone.") else -1)
    return ".".join(STORED_NAMES.get(part, part) for part in parts)


def get_stored_state(student: Student) -> dict[str, Tensor]:
    """Return the state dict under its stored keys. The tensors share the student's memory."""
    return {_get_stored_key(key): tensor for key, tensor in student.state_dict().items()}


def describe_student(student: Student) -> dict[str, Any]:
    """Return what `rebuild_student` needs in addition to the tensors."""
    architecture = {_get_stored_key(k): v for k, v in asdict(student.architecture).items()}
    description: dict[str, Any] = {"architecture": architecture, "classes": student.classes}
    if student.strides != STRIDES:
        description["strides"] = list(student.strides)
    return description | {"size": student.training_size} if student.training_size else description


def get_format_version(student: Student) -> int:
    """Return the lowest version that holds `student`. Version 2 adds two-level networks."""
    return 1 if student.strides == STRIDES else 2


def rebuild_student(description: Mapping[str, Any], stored_state: Mapping[str, Tensor]) -> Student:
    """Build a student whose tensors have the stored shapes, which pruning may have reduced."""
    stored = description["architecture"] | {"widths": tuple(description["architecture"]["widths"])}
    architecture = Architecture(**{k: stored[_get_stored_key(k)] for k in asdict(Architecture())})
    student = Student(architecture, description["classes"], pretrained=False)
    student.training_size = description.get("size")
    if "strides" in description:
        student.remove_finest_level()
    if get_stored_state(student).keys() != stored_state.keys():
        raise ValueError("its tensor names do not match its architecture")
    for key, initial in student.state_dict().items():
        module_path, _, attribute = key.rpartition(".")
        tensor = stored_state[_get_stored_key(key)].to(initial.dtype, copy=True)
        replace_tensor(student.get_submodule(module_path), attribute, tensor)
    return student


def replace_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or buffer by a tensor of any shape, and update the module's sizes."""
    old = getattr(module, name)
    is_parameter = isinstance(old, nn.Parameter)
    setattr(module, name, nn.Parameter(tensor, old.requires_grad) if is_parameter else tensor)
    if name != "weight":
        return
    if isinstance(module, nn.Conv2d):
        module.groups = len(tensor) if module.groups > 1 else 1
        module.out_channels, module.in_channels = len(tensor), tensor.shape[1] * module.groups
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = tensor.shape
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(tensor.shape)
    elif isinstance(module, nn.BatchNorm2d):
        module.num_features = len(tensor)


def save_weights(student: Student, path: Path) -> None:
    """Store convolution kernels in float16. Variances and biases need float32."""
    state = {
        key: (tensor.half() if tensor.ndim == 4 else tensor.clone()).cpu().contiguous()
        for key, tensor in get_stored_state(student).items()
    }
    description = json.dumps(
        {"format_version": get_format_version(student), **describe_student(student)}
    )
    write_atomically(path, safetensors.torch.save(state, {METADATA_KEY: description}))


def find_weights(path: Path) -> Path:
    """Resolve a run directory to its final weights, or to its dense ones if it is unfinished."""
    return next((path / n for n in (FINAL_FILE, DENSE_FILE) if (path / n).is_file()), path)


def find_training_size(path: Path, student: Student) -> int:
    """Return the input size that the weights at `path` were trained at.

    A file without it takes the default size of the model file beside it, or else its median size.
    """
    if student.training_size:
        return student.training_size
    if (model_path := path.with_name(CPU_FILE)).is_file():
        info = load_model(model_path).info
        if info.sizes == student.sizes.tolist():
            return info.size
    return int(student.sizes.median())


def load_weights(path: Path) -> Student:
    if path.is_dir():
        raise UserError(f"the directory {path} has no {FINAL_FILE}: name a finished run")
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[METADATA_KEY])
        check_format_version("the file", description["format_version"], FORMAT_VERSION)
        return rebuild_student(description, safetensors.torch.load_file(path))
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(
            f"cannot read {path} as kd_vision weights: {get_first_line(error)}"
        ) from error
