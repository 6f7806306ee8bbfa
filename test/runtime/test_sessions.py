"""Bound sessions. The CPU provider runs the same binding code as the CUDA provider."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from support import ROOT

from kd_vision import Detector, UserError
from kd_vision.runtime import cuda, providers, sessions
from kd_vision.runtime.sessions import BoundSession, PlainSession

MODELS = ["models/model.onnx", "models/model-fp16.onnx", "test/fixtures/release_0_1_0/model.onnx"]
SIZE = 96


def load_frames(width=SIZE, height=64):
    paths = sorted((ROOT / "pictures").glob("*.jpg"))
    return [cv2.resize(cv2.imread(str(path)), (width, height)) for path in paths]


def create_detector(model=MODELS[0]):
    return Detector(ROOT / model, size=SIZE, score=0.01, threads=1, provider="cpu")


def list_fields(detections):
    return [detections.boxes.tolist(), detections.scores.tolist(), detections.class_ids.tolist()]


@pytest.fixture
def enable_binding(monkeypatch):
    """Bind buffers on the CPU provider."""
    return lambda: monkeypatch.setattr("kd_vision.runtime.detector.CUDA_GRAPH_PROVIDER", "cpu")


@pytest.mark.parametrize("model", MODELS)
def test_bound_session_returns_class_ids_and_the_detections_of_a_plain_one(model, enable_binding):
    frames = load_frames(SIZE, SIZE)
    expected = list(map(create_detector(model), frames))
    assert any(map(len, expected))
    enable_binding()
    detector = create_detector(model)
    assert isinstance(detector._sessions.get_session((SIZE, SIZE)), BoundSession)
    _, scores, class_ids = detector.infer(detector.preprocess(frames[0])[1])
    assert class_ids.shape == scores.shape
    for frame, detections in zip(frames, expected, strict=True):
        assert list_fields(detector(frame)) == list_fields(detections)
        assert detector(frame).class_ids.dtype == detections.class_ids.dtype


def test_bound_session_outputs_are_not_overwritten_by_the_next_run(enable_binding):
    enable_binding()
    detector = create_detector()
    first, second = (detector.infer(detector.preprocess(frame)[1]) for frame in load_frames()[:2])
    assert not any(map(np.array_equal, first, second))


def test_concurrent_threads_with_two_shapes_get_their_own_detections(enable_binding):
    enable_binding()
    detector, frames = create_detector(), load_frames() + load_frames(SIZE, SIZE)
    expected = [list_fields(detector(frame)) for frame in frames]
    with ThreadPoolExecutor(4) as executor:
        assert list(map(list_fields, executor.map(detector, 8 * frames))) == 8 * expected


def test_thread_beyond_the_limit_gets_a_plain_session(enable_binding, monkeypatch):
    enable_binding()
    monkeypatch.setattr(sessions, "MAX_BOUND_THREADS", 1)
    detector, frame = create_detector(), load_frames(SIZE, SIZE)[0]
    expected, session = detector(frame), detector._sessions.get_session((SIZE, SIZE))
    assert session._fallback is None
    with ThreadPoolExecutor(1) as executor:
        assert list_fields(executor.submit(detector, frame).result()) == list_fields(expected)
    assert isinstance(session._fallback, PlainSession)


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.uint8), (4, np.float32)])
def test_bound_session_rejects_another_shape_or_type(channels, dtype, enable_binding):
    enable_binding()
    with pytest.raises(UserError, match=r"image must be uint8 of shape \(1, 96, 96, 4\)"):
        create_detector().infer(np.zeros((1, SIZE, SIZE, channels), dtype))


@pytest.mark.parametrize(
    ("failure", "reason"),
    [(RuntimeError("capture failed"), "capture failed"), (None, "outputs of a replay differ")],
)
def test_failed_or_stale_replay_falls_back_to_a_plain_session_with_a_warning(
    failure, reason, enable_binding, monkeypatch, caplog
):
    frame = load_frames(SIZE, SIZE)[0]
    expected = create_detector()(frame)
    enable_binding()
    session_type = providers.onnxruntime.InferenceSession
    run_with_iobinding, calls = session_type.run_with_iobinding, []

    def run_only_once(session, binding):
        if failure:
            raise failure
        if not calls:
            calls.append(run_with_iobinding(session, binding))

    monkeypatch.setattr(session_type, "run_with_iobinding", run_only_once)
    detector = create_detector()
    assert isinstance(detector._sessions.get_session((SIZE, SIZE)), PlainSession)
    assert reason in caplog.text
    assert list_fields(detector(frame)) == list_fields(expected)


@pytest.fixture
def driver(monkeypatch):
    """A mock of the CUDA driver, whose allocation is its `memory`."""
    mock = Mock(memory=np.zeros(6, np.float32))
    for name in (
        *("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain"),
        *("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuMemFreeHost"),
    ):
        getattr(mock, name).return_value = 0

    def allocate(pointer, byte_count, _flags):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_void_p))[0] = mock.memory.ctypes.data
        return 0 if byte_count.value <= mock.memory.nbytes else 2

    mock.cuMemHostAlloc = allocate
    monkeypatch.setattr(cuda, "_load_driver", lambda: mock)
    monkeypatch.setattr(cuda, "_retain_primary_context", cuda._retain_primary_context.__wrapped__)
    return mock


def test_pinned_array_is_freed_with_its_last_view(driver):
    row = cuda.allocate_pinned_array((2, 3), np.float32)[1]
    row[:] = 1
    assert driver.memory.tolist() == [0, 0, 0, 1, 1, 1]
    driver.cuMemFreeHost.assert_not_called()
    del row
    assert driver.cuMemFreeHost.call_args.args[0].value == driver.memory.ctypes.data


def test_failed_pinned_allocation_raises_and_restores_the_context(driver):
    with pytest.raises(OSError, match="cuMemHostAlloc failed with CUDA error 2"):
        cuda.allocate_pinned_array((7,), np.float32)
    driver.cuCtxPopCurrent_v2.assert_called_once()


@pytest.mark.skipif("cuda" not in providers.list_providers("auto"), reason="needs onnxruntime-gpu")
def test_cuda_provider_replays_a_graph_with_the_scores_of_the_cpu_provider():
    cpu, gpu = create_detector(MODELS[1]), Detector(size=SIZE, provider="cuda-graph")
    assert isinstance(gpu._sessions.get_session((SIZE, 64)), BoundSession)
    for frame in load_frames():
        tensor = cpu.preprocess(frame)[1]
        np.testing.assert_allclose(gpu.infer(tensor)[1], cpu.infer(tensor)[1], atol=0.02)
