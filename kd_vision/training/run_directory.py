"""A run directory: its lock, and the checks that decide whether it may be resumed."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kd_vision.runtime.model_file import CPU_FILE, GPU_FILE
from kd_vision.student.weights import DENSE_FILE, FINAL_FILE, find_weights
from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.builder import LabelingPlan
from kd_vision.training.utils import distributed
from kd_vision.utils.atomic import remove_partial_files, write_atomically
from kd_vision.utils.errors import UserError
from kd_vision.utils.format_version import check_format_version
from kd_vision.utils.outputs import OutputGuard

FORMAT_VERSION = 1
RUN_FILE = "run.json"
CHECKPOINT_FILE = "checkpoint.pt"
REPORT_FILE = "report.html"
LOCK_FILE = ".kd_vision.lock"
# A resumed run may change these. The data is compared by content, so its paths may change too.
MUTABLE_SETTINGS = {
    *("data", "output", "val", "minutes", "epochs", "image_memory", "checkpoint_seconds", "cudnn"),
    *("cpu_int8", "gpu_int8", "int8_loss", "calibration_images", "workers", "compile"),
}


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock the directory against another `train`, `label` or `export`. Call it in every process."""
    with ExitStack() as stack:
        if distributed.is_main_process():
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(directory / LOCK_FILE).acquire(blocking=False))
            except Timeout as error:
                raise UserError(f"another kd_vision command is writing to {directory}") from error
        distributed.all_gather_object(None)  # no process writes before the lock is held
        yield


def check_run_directory(config: TrainConfig) -> None:
    """Check that the output directory has no run, or one that these settings can resume."""
    directory = config.output
    resumes = (directory / CHECKPOINT_FILE).exists()
    weights = [find_weights(Path(name)) for name in (config.teacher, config.init)]
    guard = OutputGuard([*config.data, *weights])
    for name in (RUN_FILE, CHECKPOINT_FILE):
        guard.check_path(directory / name)
    if resumes and not (directory / RUN_FILE).exists():
        raise UserError(
            f"{directory} has a {CHECKPOINT_FILE} but no {RUN_FILE}, so it cannot resume"
        )
    for name in (CPU_FILE, GPU_FILE, DENSE_FILE, FINAL_FILE, REPORT_FILE):
        if guard.check_path(directory / name).exists() and not resumes:
            raise UserError(
                f"{directory} has a {name} but no run to resume: choose another --output"
            )
    if resumes:
        _check_settings(config)
        remove_partial_files(directory)


def read_labeling_plan(directory: Path) -> LabelingPlan | None:
    """Return None unless the run resumes. Call it in every process."""
    if (run := _broadcast_resumed_run(directory)) is None:
        return None
    stored = run.get("labeling")
    # A run of 0.1.0 labelled every image, and none by example.
    return LabelingPlan(**stored) if stored else LabelingPlan(False, False, [])


def record_run(config: TrainConfig, data_fingerprint: str, plan: LabelingPlan) -> None:
    """Write `run.json`. A run that resumes must have the stored `data_fingerprint`."""
    directory = config.output
    resumes = (directory / CHECKPOINT_FILE).exists()
    if resumes and _read_run_file(directory)["data"] != data_fingerprint:
        raise UserError(
            f"the run in {directory} had other images or labels: choose another --output"
        )
    run = {
        "format_version": FORMAT_VERSION,
        "data": data_fingerprint,
        "settings": config.model_dump(mode="json"),
        "labeling": plan._asdict(),
    }
    write_atomically(directory / RUN_FILE, json.dumps(run, indent=1).encode())


def apply_stored_size(config: TrainConfig) -> TrainConfig:
    """Without `size`, a run that resumes keeps the one that it chose. Call it in every process."""
    run = _broadcast_resumed_run(config.output)
    if run is None or "size" in config.model_fields_set:
        return config
    return config.model_copy(update={"size": run["settings"]["size"]})


def dump_synchronized_settings(config: TrainConfig) -> str:
    """Serialize the settings that must be equal in every process of a run."""
    return config.model_dump_json(exclude={"init", *MUTABLE_SETTINGS} - {"minutes", "epochs"})


def _broadcast_resumed_run(directory: Path) -> Any:
    """Return the main process's `run.json`, or None unless the run resumes."""
    resumes = distributed.is_main_process() and (directory / CHECKPOINT_FILE).exists()
    return distributed.broadcast_object(_read_run_file(directory) if resumes else None)


def _read_run_file(directory: Path) -> Any:
    path = directory / RUN_FILE
    try:
        run = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is corrupt: {error}") from error
    check_format_version(str(path), run["format_version"], FORMAT_VERSION)
    return run


def _check_settings(config: TrainConfig) -> None:
    stored = _read_run_file(config.output)["settings"]
    excluded = MUTABLE_SETTINGS | ({"size"} - config.model_fields_set)  # see apply_stored_size
    for name, value in config.model_dump(mode="json", exclude=excluded).items():
        if stored.get(name, value) != value:  # a setting may be newer than the run
            raise UserError(
                f"the run in {config.output} has {name} {stored[name]}, not {value}: "
                "give the same settings to resume it, or choose another --output"
            )
