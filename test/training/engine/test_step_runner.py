import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import build_splits
from torch.utils._python_dispatch import TorchDispatchMode

from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.batch import BatchSpec
from kd_vision.training.dataset.layout import LayoutSampler
from kd_vision.training.dataset.renderers import DeviceRenderer
from kd_vision.training.engine.cuda_graph import CudaGraphStepRunner, StaticBatch
from kd_vision.training.engine.model_factory import create_state, load_initial_student
from kd_vision.training.engine.muon import orthogonalize_matrices
from kd_vision.training.engine.step_runner import StepRunner
from kd_vision.training.labeling.feature_pca import FEATURE_MAP_CHANNELS
from kd_vision.training.utils.device import select_device

OPTIMIZERS = ["adamw", "muon", "sgd"]


def add_teacher_targets(example, random):
    count = len(example.objects)
    objects = replace(
        example.objects,
        has_teacher_target=random.random(count) < 0.7,
        teacher_logits=random.normal(size=example.objects.teacher_logits.shape).astype("f"),
        teacher_features=random.normal(size=(count, 8)).astype(np.float16),
    )
    feature_map = random.normal(size=(3, 4, FEATURE_MAP_CHANNELS)).astype(np.float16)
    return replace(example, objects=objects, teacher_feature_map=feature_map)


class Run:
    """A run with every loss term, whose images are on the device."""

    def __init__(self, shapes, optimiser="adamw"):
        self.config = config = TrainConfig(
            data=[shapes[0]], output=".", teacher="none", size=64, batch_size=4, map_weight=1,
            optimiser=optimiser,
        )  # fmt: skip
        splits, random = build_splits(config), np.random.default_rng(0)
        splits = replace(splits, examples=[add_teacher_targets(e, random) for e in splits.examples])
        self.state = create_state(load_initial_student(config), splits, config)
        self.sampler = LayoutSampler(splits, config)
        self.renderer = DeviceRenderer(splits.examples, config, select_device())

    def create_runner(self, runner_type=StepRunner):
        """Return a runner, and the parameters of its own copy of the state."""
        state = copy.deepcopy(self.state)
        return runner_type(state, self.renderer, self.config), list(state.student.parameters())

    def sample_batch(self, number, size=64, mosaic=1):
        return self.sampler.sample_batch(BatchSpec(number, size, mosaic))


def test_spare_rows_of_a_static_batch_change_neither_losses_nor_gradients(shapes):
    run = Run(shapes, "sgd")
    batch, static = run.sample_batch(0, mosaic=0), StaticBatch(run.sample_batch(1), select_device())
    assert static.batch.positives.valid.sum() > len(batch.positives.valid)
    static.load_batch(batch)
    results = []
    for inputs in (batch, static.batch):
        runner, parameters = run.create_runner()
        results.append((runner.run_step(inputs, 0.01).losses, [p.grad for p in parameters]))
    assert len(results[0][0]) == 5
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.operators.add(operator)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("optimiser", OPTIMIZERS)
def test_step_has_no_operator_that_a_cuda_graph_cannot_capture(shapes, optimiser):
    run = Run(shapes, optimiser)
    runner, batch = run.create_runner()[0], StaticBatch(run.sample_batch(0), select_device()).batch
    runner.run_step(batch, 0)
    with OperatorRecorder() as recorder:
        runner._compute_gradients(batch, 0)
        runner._apply_gradients()
    aten, tags = torch.ops.aten, {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert aten.convolution_backward.default in recorder.operators
    assert aten.lift_fresh.default not in recorder.operators  # a tensor from Python values
    # Indexing has a dynamic shape only with a boolean mask.
    assert {op for op in recorder.operators if tags & set(op.tags)} <= {aten.index.Tensor}


@pytest.mark.parametrize("optimiser", OPTIMIZERS)
def test_non_finite_step_changes_no_parameter_and_later_steps_learn(shapes, optimiser):
    run = Run(shapes, optimiser)
    runner, parameters = run.create_runner()
    trained = [p for p in parameters if p.ndim == 4]
    before, batch, corrupt = copy.deepcopy(trained), run.sample_batch(0), run.sample_batch(0)
    corrupt.teacher_targets.features.fill_(torch.nan)
    assert runner.run_step(corrupt, 1e-3).skipped
    torch.testing.assert_close(trained, before, rtol=0, atol=0)
    first, *_, last = (runner.run_step(batch, 1e-3).losses.sum().item() for _ in range(4))
    assert last < first


def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values():
    torch.manual_seed(0)
    matrices = [100 * torch.randn(shape) for shape in [(16, 40), (64, 16), (8, 24)]]
    for matrix, result in zip(matrices, orthogonalize_matrices(matrices), strict=True):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        singular_values = left.T @ result @ right.T
        torch.testing.assert_close(
            singular_values, singular_values.diag().diag(), atol=1e-3, rtol=0
        )
        assert 0.6 < singular_values.diag().min() < singular_values.diag().max() < 1.25


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("optimiser", OPTIMIZERS)
def test_cuda_graph_matches_eager_steps_for_new_batches_shapes_and_rates(shapes, optimiser):
    run = Run(shapes, optimiser)
    runners = [
        run.create_runner(runner_type)[0] for runner_type in (CudaGraphStepRunner, StepRunner)
    ]
    for number, size in enumerate([128, 192] * 4):
        batch = run.sample_batch(number % 2, size)
        actual, expected = (r.run_step(batch, 3e-4 * number).losses.sum().item() for r in runners)
        assert actual == pytest.approx(expected, rel=0.05)
