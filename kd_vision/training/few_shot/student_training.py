"""Trains students on the examples alone. Their weights are cached, like a teacher's outputs."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kd_vision.student.weights import load_weights, save_weights
from kd_vision.training.config import LabelConfig, TrainConfig
from kd_vision.training.dataset.input_size import compute_input_size
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.engine.model_factory import create_state, find_initial_weights
from kd_vision.training.engine.optimizer import NEW_CLASSES_BACKBONE_LR_SCALES
from kd_vision.training.engine.trainer import Trainer
from kd_vision.training.few_shot.examples import AnnotatedImage
from kd_vision.training.teachers.few_shot import FewShotStudentTeacher
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import log_info
from kd_vision.utils.errors import UserError
from kd_vision.utils.paths import get_cache_directory

CACHE_DIRECTORY = "few-shot-v1"
# A student stops at the first of two limits: a fraction of `label_minutes`, and a step count.
FOLD_TIME_FRACTION, FINAL_TIME_FRACTION = 0.12, 0.36
FOLD_STEPS, FINAL_STEPS = 200, 600
FINAL_EPOCHS = 30  # raises both step counts for a large set
BUNDLED_INITS = ("shipped", "shipped-dense", "trunk")


class _StepLimitedTrainer(Trainer):
    max_steps: int

    def _get_fraction(self, step: int | None = None) -> float:
        step = self.state.progress.step if step is None else step
        return max(super()._get_fraction(), step / self.max_steps)


class StudentFitter:
    def __init__(
        self, images: Sequence[AnnotatedImage], classes: list[str], config: LabelConfig
    ) -> None:
        self._images, self._classes, self._label_minutes = images, classes, config.label_minutes
        size = compute_input_size(self._create_splits(images))
        self._config = _create_train_config(config, size)
        self._initial_weights = find_initial_weights(self._config, small_objects=False)
        self._fold_weights: Path | None = None

    def fit_teacher(self, excluded: Sequence[int] = ()) -> FewShotStudentTeacher:
        """`excluded` are indices of the images to leave out.

        The student for all images continues from the last one that left some out.
        """
        images = [image for index, image in enumerate(self._images) if index not in excluded]
        initial_weights = self._initial_weights
        if excluded:
            time_fraction, max_steps = FOLD_TIME_FRACTION, FOLD_STEPS
        else:
            time_fraction, max_steps = FINAL_TIME_FRACTION, FINAL_STEPS
            initial_weights = self._fold_weights or initial_weights
        epoch_steps = len(images) / self._config.batch_size
        max_steps = round(max_steps * max(1, FINAL_EPOCHS * epoch_steps / FINAL_STEPS))
        config = self._config.model_copy(update={"minutes": time_fraction * self._label_minutes})
        path = self._get_cache_path(images, initial_weights, config)
        if not all(distributed.all_gather_object(_has_weights(path))):
            log_info(
                f"Training a student on {len(images)} of {len(self._images)} examples at size "
                f"{config.size}, for at most {max_steps} steps and {config.minutes:.2g} minutes"
            )
            self._train_student(images, initial_weights, config, max_steps, path)
        if excluded:
            self._fold_weights = path
        return FewShotStudentTeacher(path)

    def _create_splits(self, images: Sequence[AnnotatedImage]) -> DatasetSplits:
        return DatasetSplits(self._classes, [image.example for image in images], [], [])

    def _get_cache_path(
        self, images: Sequence[AnnotatedImage], initial_weights: Path, config: TrainConfig
    ) -> Path:
        settings = config.model_dump_json(exclude={"data", "output", "init"})
        digest = hashlib.sha256(f"{self._classes}{settings}".encode())
        digest.update(initial_weights.read_bytes())
        for record, example in images:
            objects = example.objects
            digest.update(record.pixel_digest.encode() + example.annotated_classes.tobytes())
            digest.update(objects.boxes.tobytes() + objects.class_ids.tobytes())
            digest.update(objects.ignored.tobytes())
        return get_cache_directory() / CACHE_DIRECTORY / f"{digest.hexdigest()[:32]}.safetensors"

    def _train_student(
        self,
        images: Sequence[AnnotatedImage],
        initial_weights: Path,
        config: TrainConfig,
        max_steps: int,
        path: Path,
    ) -> None:
        splits = self._create_splits(images)
        state = create_state(load_weights(initial_weights), splits, config)
        with tempfile.TemporaryDirectory(prefix="kd_vision-") as directory:
            trainer = _StepLimitedTrainer(state, splits, config, Path(directory, "checkpoint.pt"))
            trainer.max_steps = max_steps
            state = trainer.run()
        log_info(f"Trained for {state.progress.step} steps")
        save_weights(state.ema.module, path)


def _create_train_config(config: LabelConfig, size: int) -> TrainConfig:
    """Take from a `train` run only what describes its data, so that `label` shares the cache."""
    init, flip = (
        (config.init, config.flip) if isinstance(config, TrainConfig) else ("shipped", True)
    )
    early_rate, trunk_rate = NEW_CLASSES_BACKBONE_LR_SCALES
    return TrainConfig(
        data=config.data,
        output=config.output,
        synonyms=config.synonyms,
        init="shipped-pruned" if init in BUNDLED_INITS else init,
        flip=flip,
        size=size,
        sizes=[size],
        prune=False,
        early_rate=early_rate,
        trunk_rate=trunk_rate,
    )


def _has_weights(path: Path) -> bool:
    """Whether the cache entry exists and is not corrupt."""
    try:
        load_weights(path)
    except UserError:
        return False
    return True
