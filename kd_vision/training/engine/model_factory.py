"""Creates the student and the training state that a new run starts from."""

from pathlib import Path

import torch

from kd_vision.compression.pruning.sparsify import update_block_masks
from kd_vision.compression.stages import describe_initial_stages
from kd_vision.student.architecture import Architecture
from kd_vision.student.network import Student, create_classifier
from kd_vision.student.weights import DENSE_FILE, FINAL_FILE, find_weights, load_weights
from kd_vision.training.config import ModelConfig, PruningConfig, TrainConfig
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.engine.state import TrainingProgress, TrainingState
from kd_vision.training.losses.projections import Projections
from kd_vision.training.utils.progress import log_info
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError, get_first_line
from kd_vision.utils.paths import get_bundled_directory

# Only a run from dense weights prunes, so only there do these settings have an effect.
PRUNING_TARGETS = PruningConfig.model_fields.keys() - {"prune"}


def find_initial_weights(config: ModelConfig, small_objects: bool) -> Path:
    """Resolve `init` to a weights file."""
    bundled = get_bundled_directory("models")
    files = {"shipped-dense": bundled / DENSE_FILE, "shipped-pruned": bundled / FINAL_FILE}
    # The bundled pruned weights lack the early channels and states that small objects keep.
    needs_dense = not config.prune or small_objects or config.model_fields_set & PRUNING_TARGETS
    files["shipped"] = files["shipped-dense" if needs_dense else "shipped-pruned"]
    path = files.get(config.init, Path(config.init))
    return path / DENSE_FILE if (path / DENSE_FILE).is_file() else find_weights(path)


def load_initial_student(config: ModelConfig, small_objects: bool = False) -> Student:
    """Load the network that `init` names, with its own classes."""
    low, middle, high = config.widths
    architecture = Architecture(
        backbone=config.trunk,
        widths=(low, middle, high),
        heads=config.heads,
        head_width=config.head_width,
        head_depth=config.head_depth,
    )
    if config.init == "trunk":
        try:
            return Student(architecture, [], pretrained=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"cannot use --trunk {config.trunk} as a backbone: {get_first_line(error)}"
            ) from error
    student = load_weights(find_initial_weights(config, small_objects))
    for field, requested in vars(architecture).items():
        setting, stored = field.replace("backbone", "trunk"), getattr(student.architecture, field)
        if setting in config.model_fields_set and requested != stored:
            raise UserError(
                f"{setting} is {requested}, but the initial weights have {stored}: add --init trunk"
            )
    return student


@torch.no_grad()
def set_classes(student: Student, classes: list[str], names: ClassNames) -> None:
    """Replace the classifier, and keep its rows for the classes that both lists have."""
    old, old_indices = student.classifier, names.find_indices(classes, student.classes)
    new = create_classifier(old.in_features, len(classes))
    for row, name in enumerate(classes):
        if (old_row := old_indices.get(name)) is not None:
            new.weight[row], new.bias[row] = old.weight[old_row], old.bias[old_row]
    if student.classes:
        log_info(f"The initial weights have {len(old_indices)} of the {len(classes)} classes.")
    student.classifier, student.classes = new, list(classes)


def create_state(student: Student, splits: DatasetSplits, config: TrainConfig) -> TrainingState:
    """Adapt the initial student to the run's classes and input size."""
    torch.manual_seed(config.seed)  # teacher inference may have advanced the generator
    names = ClassNames(config.synonyms)
    new_classes = bool(student.classes) and not names.find_indices(splits.classes, student.classes)
    set_classes(student, splits.classes, names)
    student.set_input_sizes([config.size])
    student.training_size = config.size
    update_block_masks(student, sparse=False)
    teacher_width = splits.examples[0].objects.teacher_features.shape[1]
    projections = Projections(student.architecture.head_width, teacher_width or 1)
    stages = describe_initial_stages(student, "pruned initial weights")
    progress = TrainingProgress(new_classes, began_pruned=len(stages) > 1, stages=stages)
    if progress.began_pruned:
        log_info("The initial weights are pruned already, and keep their shape.")
    return TrainingState(student, projections, progress, config)
