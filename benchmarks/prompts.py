"""Counts the present and absent class names that the open-vocabulary teacher accepts.

On a labelled set, a class is present if two or more of the images have it, and absent if none has.
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from kd_vision.data.frame_selection import sample_evenly
from kd_vision.data.sample import ImageSet
from kd_vision.data.sources import read_parts
from kd_vision.training.config import TeacherConfig
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.image_index import create_record
from kd_vision.training.labeling.thresholds import compute_class_thresholds
from kd_vision.training.teachers.factory import open_teacher

MIN_PRESENT_IMAGES = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A labelled set, or a directory of images.")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--min-side", type=int, default=0, help="Skip smaller labelled images.")
    parser.add_argument("--tiles", type=int, help="As --teacher-tiles.")
    parser.add_argument("--present", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--absent", nargs="+", default=[], metavar="NAME")
    arguments = parser.parse_args()

    (image_set,) = read_parts([arguments.data])
    assert isinstance(image_set, ImageSet)
    samples = [s for s in image_set.samples if not s.size or max(s.size) >= arguments.min_side]
    samples = sample_evenly(samples, arguments.images)
    counts = Counter(name for s in samples if s.labels for name in set(s.labels.names))
    groups = {
        "present": arguments.present + [n for n in counts if counts[n] >= MIN_PRESENT_IMAGES],
        "absent": arguments.absent + [n for n in image_set.classes if not counts[n]],
    }
    classes = [*groups["present"], *groups["absent"]]
    config = TeacherConfig(teacher_tiles=arguments.tiles, teacher_flip=False)
    teachers = [open_teacher(config.prompted_teacher, config.teacher_size, classes)]
    ensemble = TeacherEnsemble(teachers, config)
    images = [create_record(replace(sample, labels=None)) for sample in samples]
    columns = ensemble.find_columns(classes)
    evidence = ensemble.collect_evidence(images, range(len(images)), columns)
    thresholds = compute_class_thresholds(teachers, columns, classes, evidence, config)
    for group, names in groups.items():
        accepted = [name for name in names if thresholds.has_teacher[classes.index(name)]]
        errors = accepted if group == "absent" else [n for n in names if n not in accepted]
        print(f"{group}: {len(accepted)} of {len(names)} accepted. Errors: {', '.join(errors)}")


if __name__ == "__main__":
    main()
