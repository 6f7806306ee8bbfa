"""Builds a model file's provenance. The file is distributed, so it contains no local path."""

import copy
from pathlib import Path

from kd_vision import __version__
from kd_vision.compression.stages import PER_SIZE_STAGE, describe_initial_stages, describe_stage
from kd_vision.runtime.provenance import ExportInputs, Provenance
from kd_vision.student.network import Student
from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.builder import OpenedSources
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.engine.state import TrainingState

PATH_SETTINGS = {
    "data",
    "output",
    "val",
    "init",
    "teacher",
    "teacher_class_names",
    "prompted_teacher",
    "synonyms",
}


def shorten_path(name: str | Path) -> str:
    """Keep a path's last component. A name that is no path, such as a hub id, stays unchanged."""
    path = Path(name)
    if not path.exists():
        return str(name)
    return "~" if path.resolve() == Path.home().resolve() else path.resolve().name


def describe_training(
    state: TrainingState, sources: OpenedSources, splits: DatasetSplits, config: TrainConfig
) -> Provenance:
    teachers = [shorten_path(teacher.name) for teacher in sources.ensemble.teachers]
    return {
        "kd_vision": __version__,
        "data": [shorten_path(source) for source in config.data],
        "topics": sources.image_index.topics,
        "images": len(splits.examples),
        "teacher": ", ".join(teachers) or None,
        "model_labelled": splits.model_labeled,
        "init": shorten_path(config.init),
        "trunk": state.student.architecture.backbone,
        "steps": state.progress.step,
        "minutes": round(state.progress.seconds / 60, 1),
        "synonyms": config.synonyms,
        "small_objects": splits.has_small_objects(config.size),
        "object_size": round(splits.compute_median_object_size(config.size), 1),
        "frame_scale": config.size / splits.median_side,
        "stages": [*state.progress.stages, describe_stage(PER_SIZE_STAGE, state.ema.module)],
        "settings": config.model_dump(mode="json", exclude=PATH_SETTINGS),
    }


def describe_export(
    student: Student, inputs: ExportInputs, synonyms: list[str], training: Provenance | None
) -> Provenance:
    """`training` is the provenance of the run that made the weights, if that is known."""
    if training:
        stages = training["stages"][:-1]
    else:
        single_size = copy.deepcopy(student)
        single_size.set_input_sizes(student.sizes[:1].tolist())
        stages = describe_initial_stages(single_size, "pruned weights")
    return {
        **(training or Provenance()),
        "kd_vision": __version__,
        "synonyms": synonyms,
        "stages": [*stages, describe_stage(PER_SIZE_STAGE, student)],
        "export": inputs,
    }
