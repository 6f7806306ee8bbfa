"""Writes a run's report as one self-contained HTML file."""

import base64
import io
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import cv2
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from kd_vision.data.sample import Sample
from kd_vision.evaluation.evaluator import DetectionEvaluator, Score
from kd_vision.evaluation.matching import MATCH_COLORS, MatchResult
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import draw_detections, resize_with_boxes
from kd_vision.runtime.model_file import ModelInfo, load_model
from kd_vision.runtime.model_summary import STAGE_COLUMNS, format_stage_rows, summarize_model
from kd_vision.utils.array_types import Image
from kd_vision.utils.atomic import write_atomically

GALLERY_IMAGES = 4  # per gallery
GALLERY_IMAGE_SIZE = 900


class ComparisonRow(NamedTuple):
    name: str
    score: Score | None
    parameters: int
    file_bytes: int
    milliseconds: float


class SideBySide(NamedTuple):
    """The user's own detector and the exported file, each at its default score threshold."""

    teacher: ComparisonRow
    student: ComparisonRow
    examples: list[tuple[Image, Detections, Detections]]  # the teacher's detections are first

    def format_summary(self) -> str:
        teacher, student = self.teacher, self.student
        summary = (
            f"The exported file takes {student.milliseconds:.1f} ms per frame, and your detector "
            f"{teacher.milliseconds:.1f} ms ({teacher.milliseconds / student.milliseconds:.1f} "
            "times as long)."
        )
        if not (teacher.score and student.score):
            return f"{summary} To compare their accuracy, give labelled images with --val."
        shared = student.score.ap_per_class.keys() & teacher.score.ap_per_class.keys()
        student_ap, teacher_ap = (
            mean(score.ap_per_class[name] for name in shared)
            for score in (student.score, teacher.score)
        )
        return (
            f"{summary} Their AP is {student_ap:.1f} and {teacher_ap:.1f}, on "
            f"{student.score.images} images and the {len(shared)} classes that both have."
        )


class Comparison(NamedTuple):
    model: Path
    rows: list[ComparisonRow]
    evaluator: DetectionEvaluator  # of the exported model
    image_description: str  # of the images that all rows were scored on
    side_by_side: SideBySide | None = None  # if the teacher is a third-party ONNX detector


class RunProblems(NamedTuple):
    warnings: list[str]
    failure: str | None  # why the model must not be deployed


def format_launch_command(model: Path, info: ModelInfo) -> str:
    """The image topic is the first camera of the training bags, if there were any."""
    topic = next(iter(info.origin.get("topics", [])), "/camera/image_raw")
    arguments = shlex.join([f"model:={model.resolve()}", f"image:={topic}"])
    return f"ros2 launch kd_vision detector.launch.py {arguments}"


def write_report(
    path: Path, comparison: Comparison, losses: Sequence[dict[str, float]], problems: RunProblems
) -> None:
    model = load_model(comparison.model)
    info = model.info
    matches = comparison.evaluator.match_images(info.get_score_threshold(info.size))
    ranked = sorted(
        matches, key=lambda pair: _count_errors(pair[1]) - len(pair[1].true_positives) / 2
    )
    best = [
        pair
        for pair in ranked[: min(GALLERY_IMAGES, (len(ranked) + 1) // 2)]
        if len(pair[1].true_positives)
    ]
    worst = [pair for pair in ranked[len(best) :][::-1] if _count_errors(pair[1])][:GALLERY_IMAGES]
    environment = Environment(loader=PackageLoader("kd_vision.evaluation", "."), autoescape=True)
    page = environment.get_template("report.html").render(
        launch=format_launch_command(comparison.model, info),
        problems=problems,
        rows=comparison.rows,
        compared_on=f"{len(matches)} {comparison.image_description}",
        side_by_side=comparison.side_by_side,
        image_pairs=[
            [_render_image(image, [detections], [()]) for detections in results]
            for image, *results in comparison.side_by_side.examples
        ]
        if comparison.side_by_side
        else [],
        facts=summarize_model(model),
        columns=STAGE_COLUMNS,
        stages=format_stage_rows(info),
        per_class=score["ap_per_class"] if (score := info.origin["score"]) else {},
        curves=_render_loss_curves(losses) if losses else None,
        galleries={
            title: [
                (sample.path.name, match, _render_match(sample, match)) for sample, match in pairs
            ]
            for title, pairs in (("Best images", best), ("Worst images", worst))
        },
    )
    write_atomically(path, page.encode(errors="backslashreplace"))  # a path need not be UTF-8


def _count_errors(match: MatchResult) -> int:
    return len(match.false_positives) + len(match.false_negatives)


def _render_match(sample: Sample, match: MatchResult) -> str:
    return _render_image(sample.read(), match, [MATCH_COLORS[name] for name in match._fields])


def _render_image(
    image: Image, results: Sequence[Detections], colors: Sequence[Sequence[float]]
) -> str:
    """Return a base64 JPEG. An empty color selects one per class."""
    scale = GALLERY_IMAGE_SIZE / max(image.shape[:2])
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    image, scaled = resize_with_boxes(image, results, size)
    for detections, color in zip(scaled, colors, strict=True):
        image = draw_detections(image, detections, color)
    return base64.b64encode(cv2.imencode(".jpg", image)[1].tobytes()).decode()


def _render_loss_curves(losses: Sequence[dict[str, float]]) -> str:
    """Return a base64 PNG."""
    figure = Figure((8, 3), layout="tight")
    axes = figure.subplots()
    for name in dict.fromkeys(name for row in losses for name in row if name != "minutes"):
        axes.plot(
            [row["minutes"] for row in losses], [row.get(name, 0) for row in losses], label=name
        )
    axes.set(xlabel="minutes", ylabel="weighted loss", yscale="log")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()
