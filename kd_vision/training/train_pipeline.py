"""The `train` pipeline: validate, label, train, export and report."""

from pathlib import Path
from typing import NamedTuple

import torch

from kd_vision.data.sources import list_input_files, read_parts, read_val_sets
from kd_vision.evaluation.report import RunProblems, SideBySide, write_report
from kd_vision.runtime.model_file import ModelInfo
from kd_vision.student.weights import FINAL_FILE, save_weights
from kd_vision.training.config import DEFAULT_MINUTES, TrainConfig
from kd_vision.training.dataset.builder import (
    LabeledExamples,
    OpenedSources,
    open_sources,
    pseudo_label,
    split_dataset,
)
from kd_vision.training.dataset.input_size import choose_input_size
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.engine.checkpoint import load_checkpoint, save_checkpoint
from kd_vision.training.engine.model_factory import create_state, load_initial_student
from kd_vision.training.engine.state import TrainingState
from kd_vision.training.engine.trainer import Trainer
from kd_vision.training.export.comparison import compare_models
from kd_vision.training.export.exporter import ModelExporter
from kd_vision.training.export.provenance import describe_training
from kd_vision.training.export.run_checks import check_run
from kd_vision.training.few_shot.selection import add_few_shot_teacher
from kd_vision.training.few_shot.warm_start import copy_few_shot_weights
from kd_vision.training.labeling.contact_sheet import SHEET_FILE, write_contact_sheet
from kd_vision.training.labeling.image_index import temporary_frame_directory
from kd_vision.training.run_directory import (
    CHECKPOINT_FILE,
    REPORT_FILE,
    apply_stored_size,
    check_run_directory,
    dump_synchronized_settings,
    lock_output_directory,
    read_labeling_plan,
    record_run,
)
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import log_heartbeat, log_info
from kd_vision.utils.errors import UserError
from kd_vision.utils.outputs import OutputGuard


class PreparedRun(NamedTuple):
    sources: OpenedSources
    splits: DatasetSplits
    state: TrainingState
    config: TrainConfig  # with the size that the run uses


class RunResult(NamedTuple):
    info: ModelInfo  # of the CPU file
    side_by_side: SideBySide | None
    problems: RunProblems


def train_detector(config: TrainConfig) -> RunResult | None:
    """Write the run's model files and report. Only the main process returns a result."""
    torch.backends.cudnn.enabled = config.cudnn
    with (
        distributed.init_process_group(),
        lock_output_directory(config.output),
        temporary_frame_directory(config.output) as frame_directory,
    ):
        sources, splits, state, config = prepare_run(config, frame_directory)
        log_info(f"Training on {len(splits.examples)} images, with {len(splits.held_out)} held out")
        state = Trainer(state, splits, config, config.output / CHECKPOINT_FILE).run()
        if not distributed.is_main_process():
            return None
        save_weights(state.ema.module, config.output / FINAL_FILE)
        log_info("Exporting and calibrating")
        with log_heartbeat("Exporting"):
            provenance = describe_training(state, sources, splits, config)
            exporter = ModelExporter(state.ema.module, config.size, splits, config, provenance)
            info = exporter.write_files(config.output)
        with log_heartbeat("Writing the report"):
            comparison = compare_models(sources.ensemble, splits, config.output, config.prune)
            problems = check_run(info, comparison, splits)
            write_report(config.output / REPORT_FILE, comparison, state.progress.losses, problems)
        return RunResult(info, comparison.side_by_side, problems)


def prepare_run(config: TrainConfig, frame_directory: Path) -> PreparedRun:
    """Label the sources, and load the run's checkpoint or write its first one."""
    torch.manual_seed(config.seed)
    checkpoint_path = config.output / CHECKPOINT_FILE
    if distributed.is_main_process():
        check_run_directory(config)
    config = apply_stored_size(config)
    # The checkpoint or the initial weights are read first, so that a bad file fails at once.
    resumes = distributed.is_main_process() and checkpoint_path.exists()
    initial = load_checkpoint(checkpoint_path, config) if resumes else load_initial_student(config)
    sources, labeled, fingerprint = _label_sources(config, frame_directory)
    splits = split_dataset(sources, labeled, config.resolved_map_weight > 0)
    if isinstance(initial, TrainingState):
        if initial.student.classes != splits.classes:
            raise UserError(
                f"the run in {config.output} has the classes {initial.student.classes}, "
                f"not {splits.classes}: choose another --output"
            )
        log_info(f"Resuming at step {initial.progress.step}")
        return PreparedRun(sources, splits, initial, config)
    if "size" not in config.model_fields_set:
        config = config.model_copy(update={"size": choose_input_size(splits)})
    if distributed.is_main_process():
        plan = sources.plan._replace(skipped_images=labeled.skipped_images)
        record_run(config, fingerprint, plan)
    if config.init == "shipped" and splits.has_small_objects(config.size):
        initial = load_initial_student(config, small_objects=True)
    state = create_state(initial, splits, config)
    copy_few_shot_weights(state, sources.ensemble.teachers)
    save_checkpoint(state, checkpoint_path)
    return PreparedRun(sources, splits, state, config)


def _label_sources(
    config: TrainConfig, frame_directory: Path
) -> tuple[OpenedSources, LabeledExamples, str]:
    """Also return the sources' fingerprint. If a class is missing, show its candidates."""
    with log_heartbeat("Opening the sources"):
        parts = read_parts(config.data, topics=config.topics)
        val = read_val_sets(parts, config.val)
    sources = open_sources(config, parts, val, frame_directory, read_labeling_plan(config.output))
    fingerprint = _register_sources(sources, config)
    sources = add_few_shot_teacher(sources, config)
    labeled = pseudo_label(sources, config)
    if labeled.missing:
        guard = OutputGuard(list_input_files([*parts, *val]))
        sheet_path = guard.check_path(config.output / SHEET_FILE)
        write_contact_sheet(sheet_path, labeled.missing.candidates)
        raise UserError(labeled.missing.describe(sheet_path))
    return sources, labeled, fingerprint


def _register_sources(sources: OpenedSources, config: TrainConfig) -> str:
    """Check the sources against the other processes and the stored run, and log the plan.

    Returns the sources' fingerprint.
    """
    if (image_count := len(sources.image_index.images)) < 2:
        raise UserError(
            "training needs at least 2 images that differ from each other and from the val set, "
            f"but --data has {image_count}"
        )
    fingerprint = sources.image_index.compute_fingerprint()
    if (
        len(set(distributed.all_gather_object((fingerprint, dump_synchronized_settings(config)))))
        > 1
    ):
        raise UserError("the processes of this run have different images, labels or settings")
    if distributed.is_main_process():
        record_run(config, fingerprint, sources.plan)
    minutes = config.minutes or DEFAULT_MINUTES
    budget = f"{config.epochs} epochs" if config.epochs else f"{minutes:g} minutes"
    first_step = ""
    if sources.ensemble.teachers or sources.few_shot_classes:
        has_limit = sources.plan.skipped_images is None and not sources.plan.exact_frame_count
        limit = f" for at most {config.label_minutes:g} minutes" if has_limit else ""
        first_step = f"label{limit}, then "
    log_info(f"The plan: {first_step}train for {budget}, and export.")
    return fingerprint
