import numpy as np
import pytest
import torch
from support import ROOT, load_image

from kd_vision.compression.pruning.channels import prune_channels
from kd_vision.compression.pruning.cost import Cost, CostModel
from kd_vision.compression.pruning.heads import (
    compute_head_entropies,
    freeze_heads,
    prune_heads,
    restore_frozen_heads,
    select_heads_to_prune,
)
from kd_vision.compression.pruning.refit import refit_early_layers
from kd_vision.compression.pruning.sparsify import measure_sparsity, sparsify, update_block_masks
from kd_vision.student.backbone import ACTIVATION_LIMIT, get_early_layers, normalize_frames
from kd_vision.student.weights import (
    describe_student,
    get_stored_state,
    load_weights,
    rebuild_student,
)

PIXELS = torch.randn(4, 3, 96, 128, generator=torch.Generator().manual_seed(0))
CHECKERBOARD = (torch.arange(8)[:, None] + torch.arange(8)) % 2 == 0


def get_blocks(student, size_index=0, block=8):
    matrix = student.levels[0].mixer.state_matrix.compute_matrices()[size_index].detach()
    return [matrix[i : i + block, i : i + block] for i in range(0, len(matrix), block)]


def test_sparsify_zeroes_the_checkerboard_then_by_magnitude_and_never_the_diagonal(student):
    sparsify(student, 0.3)
    assert all(b[CHECKERBOARD].all() and (b == 0).sum() == 19 for b in get_blocks(student))
    sparsify(student, 0.5)
    assert all(torch.equal(b != 0, CHECKERBOARD) for b in get_blocks(student))
    weight = student.levels[0].mixer.state_matrix.weight.data[0, :8, :8]
    weight[0, 0] = 1e-9
    before = weight.abs().fill_diagonal_(0)
    sparsify(student, 0.7)
    assert measure_sparsity(student) == pytest.approx(0.7, abs=0.005)
    assert weight.diagonal().all()
    assert before[weight == 0].max() <= before[(weight != 0) & (before > 0)].min()


@torch.no_grad()
def test_above_1024_two_blocks_pack_into_one_of_16_exactly(student):
    sparsify(student, 0.7)
    student.set_input_sizes([1024, 1056])
    update_block_masks(student, sparse=True)
    matrix = student.levels[0].mixer.state_matrix
    assert torch.equal(*matrix())
    matrix.weight.add_(torch.rand_like(matrix.weight))
    sparsify(student, 0.7)
    narrow, wide = get_blocks(student, 0, 16)[0], get_blocks(student, 1, 16)[0]
    assert not narrow[:8, 8:].any()
    assert wide[:8, 8:].any()
    assert (wide == 0).sum() == round(0.7 * 256)


@pytest.mark.parametrize(
    ("entropies", "min_heads", "expected"),
    [
        ([0.9, 0.1, 0.9, 0.2, 0.9, 0.9], 2, {0, 2, 4, 5}),
        ([0.1, 0.1, 0.1, 0.8, 0.9, 0.9], 2, {4, 5}),  # three would be odd
        ([0.1, 0.8, 0.9, 0.9, 0.9, 0.9], 2, {2, 3, 4, 5}),
        ([0.1, 0.2, 0.7, 0.8, 0.9, 0.9], 4, {4, 5}),
        ([0.1, 0.2, 0.9, 0.9], 8, set()),
    ],
)
def test_head_selection_prunes_high_entropy_and_keeps_an_even_number(
    entropies, min_heads, expected
):
    assert set(select_heads_to_prune(torch.tensor(entropies), min_heads).tolist()) == expected


@torch.no_grad()
def test_head_entropy_is_1_for_uniform_attention_and_0_for_one_token(student):
    attention_weight = student.levels[0].mixer.attention_projection[1].weight
    attention_weight[:8] = 0
    attention_weight[8:16] *= 1e6
    entropies = compute_head_entropies(student, lambda: student(PIXELS))[0]
    assert entropies[:2].tolist() == pytest.approx([1, 0], abs=1e-3)


@torch.no_grad()
def test_frozen_heads_are_restored_and_pruning_them_at_scale_0_preserves_the_output(student):
    frozen = freeze_heads(student, [torch.tensor([1, 4, 5, 11])] * 3)
    weight = student.levels[1].mixer.b_projection[0].weight
    before = weight.clone()
    weight += 0.01
    restore_frozen_heads(student, frozen, output_scale=0)
    assert torch.equal(weight[8:16], before[8:16])
    assert not torch.equal(weight[:8], before[:8])
    scaled_out, dense = student(PIXELS).logits, CostModel(student).compute_total()
    prune_heads(student, frozen)
    torch.testing.assert_close(student(PIXELS).logits, scaled_out, atol=1e-3, rtol=0)
    assert [level.mixer.heads for level in student.levels] == [8, 8, 8]
    assert CostModel(student).compute_total().parameters < dense.parameters


def prune_to_budget(
    student, widths, parameters, compute, small_objects=False, pixels=PIXELS, rounds=1
):
    dense = CostModel(student).compute_total()

    def backpropagate():
        student(pixels.clone().requires_grad_()).logits.square().mean().backward()

    budget = Cost(dense.parameters * parameters, dense.compute * compute)
    for _ in range(rounds):
        prune_channels(student, widths, budget, small_objects, backpropagate)
    left = CostModel(student).compute_total()
    return left.parameters / dense.parameters, left.compute / dense.compute


def test_channels_with_the_lowest_gates_are_pruned(student):
    router = student.levels[0].router
    router.expand_bias.data[0] = torch.arange(64) / 1000
    router.expand_bias.data[0, ::4] = -30
    expected = router.expand_bias.data[0, torch.arange(64) % 4 > 0]
    prune_to_budget(student, [48, 96, 128], 1, 1)
    assert torch.equal(router.expand_bias.data[0], expected)
    assert student(PIXELS).logits.isfinite().all()


def test_refit_reduces_the_early_layers_error_after_pruning():
    def measure_early_error(steps):
        student = load_weights(ROOT / "models/dense.safetensors").eval()
        expected = student.backbone(test_pixels)[0]
        with refit_early_layers(student, steps):
            prune_to_budget(student, [64, 96, 128], 1, 0.3, pixels=fit_pixels)
        return (student.backbone(test_pixels)[0] - expected).square().mean()

    images = np.stack([load_image(name)[:256, :384] for name in ("astronaut", "coffee")])
    fit_pixels, test_pixels = (
        normalize_frames(torch.from_numpy(p.copy())) for p in (images, images[:, :, ::-1])
    )
    assert measure_early_error(steps=150) < 0.7 * measure_early_error(steps=0)


def test_zero_importance_channels_are_pruned_first_without_changing_the_output(student):
    student.levels[2].lateral[0].weight.data[:, ::2] = 0
    before = student(PIXELS).logits
    prune_to_budget(student, [64, 96, 128], 0.95, 1)
    assert student.levels[2].lateral[0].in_channels < 960
    torch.testing.assert_close(student(PIXELS).logits, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("small_objects", [False, True])
def test_channel_pruning_meets_its_budget_and_protects_early_layers_for_small_objects(
    student, small_objects
):
    # One round overestimates the savings of adjacent layers. The scheduler prunes in five.
    parameters, compute = prune_to_budget(student, [48, 64, 48], 0.38, 0.5, small_objects, rounds=2)
    assert parameters <= 0.38
    assert compute <= 0.5
    convolutions = [m for m in student.modules() if isinstance(m, torch.nn.Conv2d)]
    assert all(conv.out_channels % 16 == 0 for conv in convolutions)
    first_three = [conv.out_channels for conv in get_early_layers(student.backbone)[:3]]
    assert (first_three == [32, 32, 32]) == small_objects
    again = rebuild_student(describe_student(student), get_stored_state(student)).eval()
    torch.testing.assert_close(again(PIXELS).logits, student(PIXELS).logits)


@torch.no_grad()
def test_backbone_activations_are_clipped_at_the_limit(student):
    assert student.backbone(1000 * PIXELS)[-1].max() == ACTIVATION_LIMIT
