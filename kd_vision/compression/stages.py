"""Summaries of a network's size after each compression step, for the model file's provenance."""

from kd_vision.compression.pruning.cost import CostModel
from kd_vision.compression.pruning.sparsify import measure_sparsity
from kd_vision.runtime.provenance import CompressionStage
from kd_vision.student.network import Student

PER_SIZE_STAGE = "routers per size"


def describe_stage(name: str, student: Student) -> CompressionStage:
    cost = CostModel(student).compute_total()
    return CompressionStage(
        stage=name,
        parameters=cost.parameters,
        work=cost.compute,
        heads=[level.mixer.heads for level in student.levels],
        channels=[level.mixer.out.out_features for level in student.levels],
        state_sparsity=round(measure_sparsity(student), 3),
    )


def describe_initial_stages(student: Student, pruned_name: str) -> list[CompressionStage]:
    """Describe the dense architecture, and then `student` if it is pruned. It has one size."""
    dense_student = Student(student.architecture, student.classes, pretrained=False)
    dense, actual = describe_stage("dense", dense_student), describe_stage(pruned_name, student)
    return [dense, actual] if actual["parameters"] < dense["parameters"] else [dense]
