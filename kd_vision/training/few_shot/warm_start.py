"""Continues a run from the student that was trained on its examples."""

from collections.abc import Sequence

from kd_vision.training.engine.state import TrainingState
from kd_vision.training.teachers.base import Teacher
from kd_vision.training.teachers.few_shot import FewShotStudentTeacher
from kd_vision.training.utils.progress import log_info


def copy_few_shot_weights(state: TrainingState, teachers: Sequence[Teacher]) -> None:
    """Change a new run's `state`, if a few-shot student has its classes and tensor shapes."""
    student = state.student
    for teacher in teachers:
        if not isinstance(teacher, FewShotStudentTeacher) or teacher.classes != student.classes:
            continue
        source, target = teacher.network.state_dict(), student.state_dict()
        if {k: v.shape for k, v in source.items()} == {k: v.shape for k, v in target.items()}:
            student.load_state_dict(source | {"sizes": target["sizes"]})
            state.rebuild_optimizer_and_ema()
            log_info("Training continues from the student that was trained on the examples.")
