"""Runs a model file on frames."""

import copy
from functools import partial
from pathlib import Path

import numpy as np

from kd_vision.runtime.adapters.class_lists import ClassNameSource
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.model_file import load_model_for_provider
from kd_vision.runtime.preprocessing import LetterboxGeometry, invert_letterbox
from kd_vision.runtime.providers import CUDA_GRAPH_PROVIDER, Backend, check_threads, list_providers
from kd_vision.runtime.session_cache import SessionCache
from kd_vision.runtime.sessions import create_session
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.errors import UserError


class Detector:
    """Detects objects in BGR frames of any shape.

    Args:
        model: A model file, a run directory, or a third-party ONNX detector. By default, the
            bundled model.
        size: The network input's long side, a multiple of 32. By default, the model's own.
        score: The lowest score to report. By default, the model's threshold for that size.
        threads: CPU threads. By default, one for small inputs and two for large ones.
        provider: "auto", "tensorrt", "cuda", "cuda-graph" or "cpu".
        class_names: A third-party detector's classes in the order of their ids, or a text file
            with one per line. By default, those in its file, or COCO's if it has 80.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        size: int | None = None,
        score: float | None = None,
        threads: int | None = None,
        provider: str = "auto",
        class_names: ClassNameSource = None,
    ) -> None:
        names, rejections = list_providers(provider), []
        for name in names:
            self.backend = Backend(name, check_threads(threads), provider == CUDA_GRAPH_PROVIDER)
            try:
                self.model = load_model_for_provider(model, name, class_names)
                self._set_options(size, score)
                self._sessions = SessionCache(
                    partial(create_session, self.model, self.backend), len(self.model.info.sizes)
                )
                # Only creating a session shows whether a GPU works. This shape fits most cameras.
                self._sessions.get_session(self.compute_geometry(640, 480).input_size)
                break
            except UserError as error:
                if name == names[-1]:
                    raise
                rejections.append(str(error))
        if names == ["cpu"] and provider == "auto":
            rejections.append("this ONNX Runtime has no GPU provider")
        self.provider_note = self.backend.provider + "".join(
            f" ({reason})" for reason in rejections
        )
        self.classes = self.model.info.classes
        self.synonyms: list[str] = self.model.info.origin.get("synonyms", [])
        self._names = np.array(self.classes)

    def with_options(self, size: int | None = None, score: float | None = None) -> "Detector":
        """Return a detector that shares this one's sessions, with another size and threshold."""
        other = copy.copy(self)
        other._set_options(size, score)
        return other

    def _set_options(self, size: int | None, score: float | None) -> None:
        if score is not None and not 0 <= score <= 1:
            raise UserError(f"score must be from 0 to 1, not {score}")
        self.size = self.model.info.size if size is None else self.model.adapter.check_size(size)
        self.score = self.model.info.get_score_threshold(self.size) if score is None else score

    def __call__(self, image: Image) -> Detections:
        geometry, tensor = self.preprocess(image)
        return self.postprocess(self.infer(tensor), geometry, image)

    def compute_geometry(self, width: int, height: int) -> LetterboxGeometry:
        """Return the network's input size for a frame, and the frame's size within it."""
        return self.model.adapter.compute_geometry(width, height, self.size)

    def preprocess(self, image: Image) -> tuple[LetterboxGeometry, Array]:
        """Stage 1 of a call: validate the frame, and convert it to the network's input."""
        if not isinstance(image, np.ndarray):
            raise UserError(f"a frame must be a NumPy array, not {type(image).__name__}")
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise UserError(
                f"a frame must be BGR, uint8 of shape (height, width, 3), "
                f"not {image.dtype} of shape {image.shape}"
            )
        geometry = self.compute_geometry(image.shape[1], image.shape[0])
        return geometry, self.model.adapter.create_tensor(image, geometry)

    def infer(self, tensor: Array) -> list[Array]:
        """Stage 2: run the network."""
        adapter = self.model.adapter
        input_size = adapter.get_input_size(tensor)
        session = self._sessions.get_session(input_size)
        try:
            return session.run(adapter.create_feeds(tensor))
        except UserError:
            self._sessions.release_sessions(max(input_size))
            raise

    def postprocess(
        self, outputs: list[Array], geometry: LetterboxGeometry, image: Image
    ) -> Detections:
        """Stage 3: convert the anchor predictions to detections in the frame's pixels."""
        boxes, scores, class_ids = self.model.adapter.postprocess(outputs, geometry, self.score)
        boxes = invert_letterbox(boxes, geometry, image)
        return Detections(boxes, scores, class_ids, self._names[class_ids])
