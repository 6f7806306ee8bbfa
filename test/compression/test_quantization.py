import copy

import cv2
import pytest
import torch
from support import ROOT, load_image

from kd_vision.compression.quantization.equalization import equalize_channels
from kd_vision.compression.quantization.gptq import get_quantized_layers, round_rows, round_weights
from kd_vision.compression.quantization.sensitivity import compute_weighted_outputs
from kd_vision.student.backbone import normalize_model_input
from kd_vision.student.fusion import fuse_batch_norms
from kd_vision.student.weights import load_weights

INPUTS = [
    cv2.cvtColor(cv2.resize(load_image(name), (128, 128)), cv2.COLOR_BGR2BGRA)[None]
    for name in ("astronaut", "chelsea", "coffee")
]
PIXELS = torch.cat([normalize_model_input(tensor) for tensor in INPUTS])


@pytest.fixture
def fused_student():
    student = load_weights(ROOT / "models/final.safetensors").eval()
    fuse_batch_norms(student)
    return student


@torch.no_grad()
def measure_error(student, reference):
    target = reference(PIXELS)
    outputs = [compute_weighted_outputs(p, target) for p in (student(PIXELS), target)]
    return torch.dist(*outputs)


def add_activation_rounding(student, level_count):
    def round_input(_, inputs):
        step = (inputs[0].max() - inputs[0].min()) / level_count
        return (inputs[0] / step).round() * step

    rounded = copy.deepcopy(student)
    for layer in get_quantized_layers(rounded)[1:]:
        layer.register_forward_pre_hook(round_input)
    return rounded


@torch.no_grad()
def test_equalization_preserves_the_output_and_reduces_its_rounding_error(fused_student):
    tower = fused_student.levels[1].head_tower
    tower[0].weight[::2] *= 30
    tower[1].weight[:, ::2] /= 30
    equalized = copy.deepcopy(fused_student)
    equalize_channels(equalized, INPUTS)
    assert measure_error(equalized, fused_student) < 0.01
    before, after = (
        measure_error(add_activation_rounding(student, 255), fused_student)
        for student in (fused_student, equalized)
    )
    assert after < before / 2


def test_rounded_weights_lie_on_the_quantizers_grid_and_beat_nearest_rounding():
    torch.manual_seed(0)
    weight, inputs = torch.randn(2, 16, 27), torch.randn(2, 1, 500) + 0.2 * torch.randn(2, 27, 500)
    step = weight.abs().amax(-1, keepdim=True) / 64
    rounded = round_rows(weight, inputs @ inputs.mT)
    torch.testing.assert_close(rounded / step, (rounded / step).round(), atol=1e-3, rtol=0)
    torch.testing.assert_close(rounded.abs().amax(-1, keepdim=True), 64 * step)
    ours, nearest = (
        ((w - weight) @ inputs).norm() for w in (rounded, (weight / step).round() * step)
    )
    assert ours < nearest / 2


@torch.no_grad()
def test_round_weights_beats_nearest_rounding_on_the_detections(fused_student):
    nearest = copy.deepcopy(fused_student)
    for layer in get_quantized_layers(nearest):
        step = layer.weight.abs().amax([*range(1, layer.weight.ndim)], True) / 64 + 1e-12
        layer.weight.copy_((layer.weight / step).round() * step)
    rounded = round_weights(fused_student, INPUTS)
    assert measure_error(rounded, fused_student) < measure_error(nearest, fused_student) / 2
