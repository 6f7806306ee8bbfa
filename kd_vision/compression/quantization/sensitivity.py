"""Measures how much an error in each layer's output would change the detections."""

from collections.abc import Callable, Sequence

import onnx
import torch
from torch import Tensor, nn

from kd_vision.runtime.model_file import INPUT, OUTPUTS
from kd_vision.runtime.providers import Backend, open_session
from kd_vision.student.backbone import normalize_model_input
from kd_vision.student.network import Prediction, Student
from kd_vision.utils.array_types import Array

BOX_WEIGHT = 8.0  # a box edge that is off by 1/8 of the box's size counts as one logit

# Receives a layer, its input and output, and their gradients.
Observer = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor], None]


def compute_weighted_outputs(prediction: Prediction, reference: Prediction) -> Tensor:
    """Return logits and boxes, scaled so that their squared error counts only on detections."""
    scores, boxes = reference.logits.detach().sigmoid(), reference.boxes.detach()
    weights = scores / scores.max().clamp(min=1e-6)
    extents = (boxes[..., 2:] - boxes[..., :2]).clamp(min=4).repeat(1, 1, 2)
    box_weights = BOX_WEIGHT * weights.amax(-1, keepdim=True) / extents
    return torch.cat([prediction.logits * weights, prediction.boxes * box_weights], -1)


@torch.no_grad()
def measure_output_errors(
    graphs: Sequence[onnx.ModelProto], student: Student, tensors: Sequence[Array]
) -> list[float]:
    """Return the squared error of each graph's weighted outputs, against those of `student`."""
    sessions = [open_session(g.SerializeToString(), Backend("cpu", 1), {}, "") for g in graphs]
    errors = [0.0] * len(graphs)
    for tensor in tensors:
        reference = student(normalize_model_input(tensor))
        expected = compute_weighted_outputs(reference, reference)
        for index, session in enumerate(sessions):
            boxes, _, logits = map(torch.from_numpy, session.run(OUTPUTS, {INPUT: tensor}))
            actual = reference._replace(boxes=boxes, logits=logits)
            errors[index] += (
                torch.dist(compute_weighted_outputs(actual, reference), expected).item() ** 2
            )
    return errors


def observe_gradients(
    student: Student, layers: Sequence[nn.Module], tensors: Sequence[Array], observe: Observer
) -> None:
    """Backpropagate a random projection of the outputs, for each network input in `tensors`.

    The squared gradients estimate the diagonal of the output error's Gauss-Newton matrix.
    """
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record_call(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0], output))
        return output.clone()  # the next activation may be in place

    generator = torch.Generator().manual_seed(0)
    handles = [layer.register_forward_hook(record_call) for layer in layers]
    with torch.enable_grad():
        for tensor in tensors:
            calls.clear()
            prediction = student(normalize_model_input(tensor).requires_grad_())
            outputs = compute_weighted_outputs(prediction, prediction)
            direction = torch.randn(outputs.shape, generator=generator)
            gradients = torch.autograd.grad(outputs, [t for c in calls for t in c[1:]], direction)
            with torch.no_grad():
                for index, call in enumerate(calls):
                    observe(*call, *gradients[2 * index : 2 * index + 2])
    for handle in handles:
        handle.remove()
