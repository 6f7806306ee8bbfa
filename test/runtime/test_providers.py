"""Sessions: which file a provider gets, which sessions are kept, and how one fails."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import ROOT

from kd_vision import Detector, UserError
from kd_vision.compression.export import write_model
from kd_vision.runtime import providers
from kd_vision.runtime.model_file import load_model, load_model_for_provider
from kd_vision.runtime.preprocessing import compute_letterbox
from kd_vision.runtime.session_cache import MAX_SHAPES_PER_SIZE, SessionCache

CPU_MODEL, GPU_MODEL = ROOT / "models/model.onnx", ROOT / "models/model-fp16.onnx"


def test_session_cache_keeps_four_shapes_at_each_of_five_sizes():
    created = []
    cache = SessionCache(created.append, size_count=5)
    input_sizes = [
        compute_letterbox(*shape, size).input_size
        for size in (320, 416, 512, 640, 1088)
        for shape in ((640, 480), (1280, 720), (480, 640), (512, 512))
    ]
    for input_size in 2 * input_sizes:
        cache.get_session(input_size)
    assert created == input_sizes


def test_session_cache_evicts_only_the_oldest_shape_of_the_same_size():
    cache = SessionCache(lambda _: object(), size_count=1)
    other_size, oldest = cache.get_session((320, 32)), cache.get_session((640, 32))
    for index in range(MAX_SHAPES_PER_SIZE):
        cache.get_session((32 * (index + 1), 640))
    assert cache.get_session((320, 32)) is other_size
    assert cache.get_session((640, 32)) is not oldest


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_gpu_provider_gets_the_fp16_file_of_the_same_export_or_is_rejected(provider, tmp_path):
    assert load_model_for_provider(CPU_MODEL, provider).path == GPU_MODEL
    renamed, sibling = shutil.copy(CPU_MODEL, tmp_path / "a.onnx"), tmp_path / "a-fp16.onnx"
    with pytest.raises(UserError, match="or use provider cpu"):
        load_model_for_provider(renamed, provider)
    shutil.copy(GPU_MODEL, sibling)
    assert load_model_for_provider(renamed, provider).path == sibling
    info = load_model(GPU_MODEL).info
    write_model(onnx.load(GPU_MODEL), replace(info, classes=info.classes[::-1]), sibling)
    with pytest.raises(UserError, match="of the same run"):
        load_model_for_provider(renamed, provider)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_auto_provider_preloads_cuda_and_takes_the_cpu_for_a_lone_int8_file(monkeypatch, tmp_path):
    preloads, listed = [], ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(providers.onnxruntime, "get_available_providers", lambda: listed)
    monkeypatch.setattr(providers.onnxruntime, "preload_dlls", lambda: preloads.append(True))
    providers._preload_gpu_libraries.cache_clear()
    note = Detector(shutil.copy(CPU_MODEL, tmp_path), size=64).provider_note
    assert note.startswith("cpu (provider cuda cannot run the INT8 file")
    assert not preloads
    Detector(size=64)
    assert preloads == [True]


def test_failed_run_raises_and_does_not_fall_back_where_enable_fallback_is_ignored(monkeypatch):
    create_session = providers.onnxruntime.InferenceSession
    monkeypatch.setattr(
        providers.onnxruntime,
        "InferenceSession",
        lambda *arguments, enable_fallback: create_session(*arguments),
    )
    detector = Detector(size=64, provider="cpu")
    assert not detector._sessions.get_session((64, 64))._session._enable_fallback
    with pytest.raises(UserError, match=r"ONNX Runtime failed on an input of shape \(1, 64"):
        detector.infer(np.zeros((1, 64, 64, 3), np.uint8))
    assert detector.infer(np.zeros((1, 64, 64, 4), np.uint8))


@pytest.mark.parametrize("model", ["~no_such_user/model.onnx", "x" * 5000, "a\0b"], ids=range(3))
def test_unusable_model_path_is_a_user_error(model):
    with pytest.raises(UserError, match="does not exist"):
        Detector(model)
