"""Opens teachers by name, and assigns each class to one of them."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path

from kd_vision.student.weights import find_weights
from kd_vision.training.config import TeacherConfig, split_assignment
from kd_vision.training.teachers.base import Teacher
from kd_vision.training.teachers.closed_set import ClosedSetTeacher
from kd_vision.training.teachers.hugging_face import load_pretrained
from kd_vision.training.teachers.onnx_file import OnnxTeacher
from kd_vision.training.teachers.open_vocabulary import (
    FAMILIES,
    OpenVocabularyTeacher,
    OwlTeacher,
    Prompts,
)
from kd_vision.training.teachers.student import StudentTeacher
from kd_vision.training.utils.progress import log_info
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError

NONE = "none"
MAX_LISTED_CLASSES = 12


def open_teacher(
    name: str, short_side: int, prompts: Prompts | Sequence[str], class_names: Sequence[str] = ()
) -> Teacher:
    """`prompts` are an open-vocabulary teacher's classes, and `class_names` an ONNX file's."""
    path = find_weights(Path(name))
    if path.suffix == ".safetensors" and path.is_file():
        return StudentTeacher(name, path)
    if path.is_file() or path.suffix.lower() == ".onnx":
        return OnnxTeacher(name, path, class_names)
    config = load_pretrained(name, "AutoConfig")
    if config.model_type in FAMILIES:
        texts = prompts if isinstance(prompts, Mapping) else {name: [name] for name in prompts}
        return FAMILIES[config.model_type](name, config, short_side, texts)

    from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

    if config.model_type not in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES:
        raise UserError(f"the teacher {name} is a {config.model_type} model, and not a detector")
    return ClosedSetTeacher(name, config, short_side)


def choose_teachers(
    config: TeacherConfig, classes: Sequence[str], labeled: Sequence[str]
) -> list[Teacher]:
    """Return the teachers of `classes`, the prompted one last. Without classes, the main one."""
    names, teachers = ClassNames(config.synonyms), []
    described = read_prompts(config, classes)
    prompts = {name: described.get(name, [name]) for name in classes}
    if config.teacher.lower() != NONE:
        teachers.append(
            open_teacher(config.teacher, config.teacher_size, prompts, config.teacher_class_names)
        )
    if not classes:
        if teachers and isinstance(teachers[0], OpenVocabularyTeacher):
            raise UserError(f"the teacher {config.teacher} must be told what to find: --classes")
        return teachers
    known = [*labeled, *(name for teacher in teachers for name in teacher.classes if name)]
    class_lists = [labeled, *(teacher.classes for teacher in teachers)]
    matched = {name for others in class_lists for name in names.find_indices(classes, others)}
    unknown = [name for name in classes if name not in matched and name not in described]
    prompted = [name for name in classes if name in unknown or name in described]
    if teachers and isinstance(teachers[0], OpenVocabularyTeacher):
        prompted = []
    if prompted and (not teachers or config.prompted_teacher.lower() == NONE):
        if described:
            raise UserError("--prompts needs a teacher: remove `none` from the teacher settings")
        raise UserError(
            f"unknown class {unknown[0]!r}: no source labels it, and no teacher knows it. "
            f"{suggest_name(unknown[0], known) or 'Give labels for it'}"
        )
    assignments = [
        (teacher, [n for n in names.find_indices(classes, teacher.classes) if n not in prompted])
        for teacher in teachers
    ]
    if prompted:
        texts = {name: prompts[name] for name in prompted}
        assignments.append((_open_prompted_teacher(config, texts), prompted))
    assignments = [(teacher, class_names) for teacher, class_names in assignments if class_names]
    for teacher, class_names in assignments:
        listed = (
            ", ".join(class_names)
            if len(class_names) <= MAX_LISTED_CLASSES
            else f"{len(class_names)} classes"
        )
        qualifier = ", prompted," if isinstance(teacher, OpenVocabularyTeacher) else ""
        log_info(f"{teacher.name}{qualifier} teaches {listed}")
    for name in unknown:
        if hint := suggest_name(name, known, 0.8):
            log_info(f"{name!r} is prompted for. {hint}")
    return [teacher for teacher, _ in assignments]


def read_prompts(config: TeacherConfig, classes: Sequence[str]) -> dict[str, list[str]]:
    """Return the texts of `prompts`, by their class's spelling in `classes`."""
    texts: dict[str, list[str]] = {}
    for name, text in map(split_assignment, config.prompts):
        texts.setdefault(classes[find_class_id("prompts", name, classes, config)], []).append(text)
    return texts


def find_class_id(setting: str, name: str, classes: Sequence[str], config: TeacherConfig) -> int:
    """Return the index in `classes` of a name that `setting` gives."""
    if not (class_ids := ClassNames(config.synonyms).find_indices([name], classes)):
        hint = suggest_name(name, classes) or "Add it to --classes"
        raise UserError(f"{setting} names {name!r}, which is not one of the classes. {hint}")
    return class_ids[name]


def _open_prompted_teacher(config: TeacherConfig, prompts: Prompts) -> OpenVocabularyTeacher:
    teacher = open_teacher(config.prompted_teacher, config.teacher_size, prompts)
    if not isinstance(teacher, OpenVocabularyTeacher):
        raise UserError(f"the prompted_teacher {config.prompted_teacher} takes no prompts")
    return teacher


def open_box_encoder(config: TeacherConfig, teachers: Sequence[Teacher]) -> OwlTeacher | None:
    """Return the prompted teacher, if `example_teacher` can use its box embeddings."""
    encoder: Teacher | None = None
    if config.example_teacher != "student" and config.prompted_teacher.lower() != NONE:
        opened = (teacher for teacher in teachers if teacher.name == config.prompted_teacher)
        encoder = next(opened, None) or _open_prompted_teacher(config, {})
    if isinstance(encoder, OwlTeacher):
        return encoder
    if config.example_teacher == "embeddings":
        raise UserError(
            "example_teacher `embeddings` needs an OWL-ViT or OWLv2 model as prompted_teacher, "
            f"not {config.prompted_teacher}"
        )
    return None


def suggest_name(name: str, known: Sequence[str], cutoff: float = 0.6) -> str:
    matches = difflib.get_close_matches(name.lower(), set(known), 3, cutoff)
    return f"Did you mean {' or '.join(matches)}?" if matches else ""
