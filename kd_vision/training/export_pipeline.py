"""The `export` pipeline: stored weights to both model files, without training or a teacher."""

from pathlib import Path

from kd_vision.data.sources import read_parts, read_val_sets
from kd_vision.evaluation.evaluator import FALLBACK_THRESHOLD
from kd_vision.runtime.model_file import CPU_FILE, GPU_FILE, ModelInfo, load_model
from kd_vision.runtime.provenance import ExportInputs
from kd_vision.student.network import Student
from kd_vision.student.weights import FINAL_FILE, find_training_size, find_weights, load_weights
from kd_vision.training.config import ExportConfig, resolve_input_sizes
from kd_vision.training.dataset.builder import check_val_classes
from kd_vision.training.dataset.splits import DatasetSplits, split_held_out
from kd_vision.training.export.exporter import ModelExporter
from kd_vision.training.export.provenance import describe_export, shorten_path
from kd_vision.training.labeling.image_index import index_images, temporary_frame_directory
from kd_vision.training.labeling.predictions import TeacherPredictions
from kd_vision.training.labeling.pseudo_labels import Example, PseudoLabeler
from kd_vision.training.labeling.thresholds import ClassThresholds
from kd_vision.training.run_directory import lock_output_directory
from kd_vision.training.utils.progress import log_info
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError


def export_weights(config: ExportConfig) -> ModelInfo:
    """Write both model files, and return the CPU file's metadata."""
    for path in (config.output / CPU_FILE, config.output / GPU_FILE):
        if path.exists():
            raise UserError(f"{path} exists: choose another --output")
    weights_path = find_weights(config.weights)
    student = load_weights(weights_path)
    previous = _read_previous_export(weights_path, student)
    training = previous.origin if previous else None
    synonyms = list(dict.fromkeys([*(training["synonyms"] if training else []), *config.synonyms]))
    stored_sizes = student.sizes.tolist() if len(student.sizes) > 1 else []
    size = config.size or find_training_size(weights_path, student)
    sizes = resolve_input_sizes(size, config.sizes or stored_sizes)
    student.set_input_sizes(sizes)
    thresholds = [
        previous.get_score_threshold(s) if previous else FALLBACK_THRESHOLD for s in sizes
    ]

    with (
        lock_output_directory(config.output),
        temporary_frame_directory(config.output) as frame_directory,
    ):
        splits = _build_splits(config, student.classes, ClassNames(synonyms), frame_directory)
        if not any(example.annotated_classes.any() for example in splits.examples):
            source = f"those of the {CPU_FILE} beside the weights" if previous else thresholds[0]
            log_info(f"--data labels none of the classes, so the score thresholds are {source}.")
        log_info("Exporting and calibrating")
        inputs = ExportInputs(
            weights=weights_path.name,
            data=[shorten_path(path) for path in config.data],
            images=min(config.calibration_images, len(splits.examples)),
        )
        provenance = describe_export(student, inputs, synonyms, training)
        exporter = ModelExporter(student, size, splits, config, provenance, thresholds)
        return exporter.write_files(config.output)


def _read_previous_export(weights_path: Path, student: Student) -> ModelInfo | None:
    """Read the model file that a run exported from these weights, if it is still beside them."""
    model_path = weights_path.with_name(CPU_FILE)
    if weights_path.name != FINAL_FILE or not model_path.is_file():
        return None
    info = load_model(model_path).info
    return info if (info.classes, info.sizes) == (student.classes, student.sizes.tolist()) else None


def _build_splits(
    config: ExportConfig, classes: list[str], names: ClassNames, frame_directory: Path
) -> DatasetSplits:
    """Hold out labelled images for the score thresholds. All others serve for calibration."""
    parts = read_parts(config.data, topics=config.topics)
    val = read_val_sets(parts, config.val)
    check_val_classes(val, classes, names)
    index = index_images(parts, val, config.max_frames, frame_directory)
    if not index.images:
        raise UserError("every image of --data is also in the val set, which is not calibrated on")
    labeled: list[Example] = []
    unlabeled: list[Example] = []
    for image_set, images in zip(index.sets, index.records, strict=True):
        class_ids = names.find_indices(image_set.classes, classes)
        labeler = PseudoLabeler(class_ids, ClassThresholds.create_disabled(len(classes)))
        examples = labeled if class_ids else unlabeled
        examples += [labeler(i, TeacherPredictions.create_empty(len(classes))) for i in images]
    calibration, held_out = split_held_out(labeled) if len(labeled) > 1 else (labeled, [])
    # The weights may have trained on the held-out images, so the score does not call them that.
    return DatasetSplits(
        classes, [*calibration, *unlabeled], held_out, val, held_out_name="images of --data"
    )
