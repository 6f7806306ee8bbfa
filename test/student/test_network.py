import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from kd_vision.student.architecture import Architecture
from kd_vision.student.backbone import create_backbone, normalize_frames
from kd_vision.student.depthwise import replace_depthwise_convolutions
from kd_vision.student.mixer import Mixer, StateMatrix
from kd_vision.student.neck import upsample_nearest
from kd_vision.student.router import Router
from kd_vision.student.weights import load_weights, save_weights
from kd_vision.training.engine.model_factory import set_classes
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError


@torch.no_grad()
def test_the_mixer_equals_the_token_by_token_recurrence():
    torch.manual_seed(0)
    mixer = Mixer(channels=16, heads=4).double()
    for parameter in mixer.parameters():
        parameter.normal_(0, 0.3)
    x = torch.randn(1, 16, 5, 7, dtype=torch.float64)
    b, c, d = (
        part(x)[0].flatten(1)
        for part in (mixer.b_projection, mixer.c_projection, mixer.attention_projection)
    )

    written, total = torch.zeros(32, 16, dtype=torch.float64), torch.zeros(32, dtype=torch.float64)
    for t, token in enumerate(x[0].flatten(1).T):  # a running softmax
        total += d[:, t].exp()
        weight = (d[:, t].exp() / total)[:, None]
        written = (1 - weight) * written + weight * torch.outer(b[:, t], token)
    states, matrix = torch.zeros_like(written), mixer.state_matrix.compute_matrices()[0]
    for _ in range(8):
        states = matrix @ states + written
    states = mixer.norm(states)
    mixed = mixer.out(mixer.value(states) * functional.silu(mixer.gate(states)))

    assert torch.allclose(mixer(x, 0)[0].flatten(1), mixed.T @ c, rtol=0, atol=1e-12)


def test_a_state_matrix_stays_block_diagonal_and_stable_whatever_it_learns():
    matrix = StateMatrix(24)
    assert torch.allclose(matrix.compute_matrices()[0], torch.eye(24) / 2, atol=0.1)
    nn.init.normal_(matrix.weight, std=5)
    learned = matrix.compute_matrices()[0].detach()
    assert torch.equal(learned != 0, torch.block_diag(*[torch.ones(8, 8)] * 3) != 0)
    assert learned.abs().sum(1).max() == pytest.approx(0.9)


@torch.no_grad()
def test_each_size_has_its_own_routers_and_others_take_the_nearest(student):
    student.set_input_sizes([64, 128, 256])
    frames = {side: torch.randn(1, 3, 32, side) for side in (64, 96, 128, 192, 224, 320)}
    before = {side: student(pixels).logits for side, pixels in frames.items()}
    student.levels[0].router.expand_bias[1] += 1
    changed = [
        side for side in frames if not torch.equal(student(frames[side]).logits, before[side])
    ]
    assert changed == [128, 192]


@torch.no_grad()
def test_router_gates_differ_between_similar_frames_after_training():
    torch.manual_seed(0)
    router = Router(32)
    router.squeeze.abs_().neg_()  # on positive inputs, every ReLU unit would be dead
    frames = 1 + 0.1 * torch.rand(64, 32, 1, 1)
    for _ in range(100):
        trained = router.compute_gates(frames, 0)
    assert trained.std(0).mean() > 1e-3
    torch.testing.assert_close(
        router.eval().compute_gates(frames[:1], 0), trained[:1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("size", "stride"), [(5, 1), (5, 2), (3, 2)])
@pytest.mark.parametrize("shape", [(8, 10), (7, 5), (2, 2)])
def test_the_fast_depthwise_gradients_equal_torchs(size, stride, shape):
    plain = nn.Conv2d(6, 6, size, stride, size // 2, groups=6, bias=False).double()
    replace_depthwise_convolutions(fast := copy.deepcopy(plain))
    assert type(fast) is not nn.Conv2d
    x = torch.randn(2, 6, *shape, dtype=torch.float64, requires_grad=True)
    expected, actual = (torch.autograd.grad(c(x).sin().sum(), [x, c.weight]) for c in (plain, fast))
    torch.testing.assert_close(actual, expected)


def test_upsampling_is_nearest_neighbor():
    x = torch.randn(2, 3, 4, 5)
    assert torch.equal(upsample_nearest(x), functional.interpolate(x, scale_factor=2))


@torch.no_grad()
def test_backbone_on_bgr_bytes_matches_timm_on_normalized_rgb():
    ours = create_backbone(Architecture.backbone, pretrained=True).eval()
    theirs = timm.create_model(Architecture.backbone, pretrained=True, features_only=True).eval()
    frame = torch.randint(0, 256, (1, 96, 96, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = theirs(((frame.flip(-1) / 255 - mean) / std).permute(0, 3, 1, 2))[2]
    inner = ..., slice(1, None), slice(1, None)  # the padding's colour differs
    torch.testing.assert_close(
        ours(normalize_frames(frame))[0][inner], expected[inner], atol=1e-3, rtol=1e-3
    )


def test_set_classes_keeps_the_classifier_rows_of_matching_names(student):
    student.classes = ["couch", "dog", "dining table"]
    old = student.classifier.weight.clone()
    set_classes(student, ["Dining_Table", "pallet", "sofa"], ClassNames())
    assert torch.equal(student.classifier.weight[[0, 2]], old[[2, 0]])
    assert student.classifier.bias[1].sigmoid() < 0.01


@torch.no_grad()
def test_weights_round_trip_and_a_truncated_file_is_rejected(student, tmp_path):
    save_weights(student, path := tmp_path / "weights.safetensors")
    loaded, pixels = load_weights(path).eval(), torch.randn(1, 3, 64, 64)
    assert loaded.classes == student.classes
    torch.testing.assert_close(loaded(pixels).logits, student(pixels).logits, atol=0.05, rtol=0)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"weights\.safetensors"):
        load_weights(path)
