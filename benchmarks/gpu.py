"""Compares the CUDA provider's detections with the CPU's, and times its call against peers.

A peer is timed as its network alone, without transfers, in the fastest of its configurations.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, product
from pathlib import Path

from peers import load_with_shape, resize_to_camera, time_interleaved, to_planar_tensor

# isort: split
import numpy as np
import onnxruntime
from onnxruntime.transformers.float16 import convert_float_to_float16

from kd_vision import Detector
from kd_vision.data.sources import read_frames
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.providers import PROVIDERS, create_uncaptured_run_options
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.boxes import pairwise_iou

Call = Callable[[int], object]
MATCH_IOU = 0.9
PEER_OPTIONS = {
    "NCHW": {},
    "NHWC": {"prefer_nhwc": "1"},
    "NHWC, fused bias": {"prefer_nhwc": "1", "fuse_conv_bias": "1"},
}


def create_stage_calls(detector: Detector, images: Sequence[Image]) -> dict[str, Call]:
    """Return the whole call, and each of its stages on precomputed inputs."""
    geometries, tensors = zip(*map(detector.preprocess, images), strict=True)
    results = list(zip(map(detector.infer, tensors), geometries, images, strict=True))
    return {
        "whole call": lambda index: detector(images[index % len(images)]),
        "preprocess": lambda index: detector.preprocess(images[index % len(images)]),
        "infer": lambda index: detector.infer(tensors[index % len(images)]),
        "postprocess": lambda index: detector.postprocess(*results[index % len(images)]),
    }


def create_replay_call(
    model: bytes, tensor: Array, provider: str, provider_options: Mapping[str, str]
) -> Call:
    """Return a replay of the network's CUDA graph. Its input and outputs stay on the device."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    cuda_options = {"enable_cuda_graph": "1", **provider_options} if provider == "cuda" else {}
    session = onnxruntime.InferenceSession(
        model, options, [(PROVIDERS[provider], cuda_options)], enable_fallback=0
    )
    if session.get_providers()[0] != PROVIDERS[provider]:
        raise RuntimeError(f"provider {provider} did not start")
    input_name, binding = session.get_inputs()[0].name, session.io_binding()
    outputs = session.run(None, {input_name: tensor}, create_uncaptured_run_options())
    binding.bind_ortvalue_input(
        input_name, onnxruntime.OrtValue.ortvalue_from_numpy(tensor, provider)
    )
    for description, output in zip(session.get_outputs(), outputs, strict=True):
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
            output.shape, output.dtype.type, provider
        )
        binding.bind_ortvalue_output(description.name, value)
    session.run_with_iobinding(binding)  # captures
    return lambda _index: session.run_with_iobinding(binding)


def create_peer_variants(path: Path, tensor: Array) -> dict[str, tuple[bytes, Array]]:
    """Return the peer and its input in each precision, with the input's shape fixed."""
    model = load_with_shape(path, tensor.shape)
    variants = {"FP32": (model.SerializeToString(), tensor)}
    variants["FP16"] = convert_float_to_float16(model).SerializeToString(), tensor.astype("float16")
    return variants


def describe_agreement(actual: Sequence[Detections], expected: Sequence[Detections]) -> str:
    """Match each expected box to the actual box of its class and frame with the highest IoU."""
    box_errors, score_errors = [], []
    for found, reference in zip(actual, expected, strict=True):
        same_class = reference.class_ids[:, None] == found.class_ids
        for row, overlaps in enumerate(pairwise_iou(reference.boxes, found.boxes) * same_class):
            if overlaps.max(initial=0) >= MATCH_IOU:
                match = overlaps.argmax()
                box_errors.append(np.abs(found.boxes[match] - reference.boxes[row]).max())
                score_errors.append(abs(found.scores[match] - reference.scores[row]))
    return (
        f"{len(box_errors)} of {sum(map(len, expected))} boxes matched at IoU {MATCH_IOU} "
        f"({sum(map(len, actual))} found), within {max(box_errors, default=np.nan):.2f} px "
        f"and {max(score_errors, default=np.nan):.4f} of score"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, nargs="*", help="ONNX files with an NCHW float input")
    parser.add_argument("--frames", type=Path, required=True, help="real images, or a video")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--provider", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    images = [resize_to_camera(frame.image) for frame in islice(read_frames([args.frames]), 20)]
    detector = Detector(
        args.model, size=args.size, provider=args.provider.replace("cuda", "cuda-graph")
    )
    reference = Detector(detector.model.path, size=args.size, provider="cpu")
    print(describe_agreement(list(map(detector, images)), list(map(reference, images))))
    calls = {
        ("kd_vision", stage): call for stage, call in create_stage_calls(detector, images).items()
    }
    for peer in args.peers:
        variants = create_peer_variants(peer, to_planar_tensor(images[0], args.size) / 255)
        for precision, layout in product(variants, PEER_OPTIONS):
            try:
                calls[peer.stem, f"{precision}, {layout}"] = create_replay_call(
                    *variants[precision], args.provider, PEER_OPTIONS[layout]
                )
            except Exception as error:  # ONNX Runtime's errors have no narrower base class
                print(f"{peer.stem} does not run in {precision}, {layout}: {error}")
    times = time_interleaved(calls, args.rounds)
    for (name, variant), milliseconds in times.items():
        print(f"{name:12}{variant:26}{milliseconds:8.3f} ms")
    for peer in args.peers:
        fastest = min((ms for (name, _), ms in times.items() if name == peer.stem), default=np.nan)
        print(f"speedup over {peer.stem}: {fastest / times['kd_vision', 'whole call']:.2f}x")


if __name__ == "__main__":
    main()
