"""The interface between `Detector` and a model family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from kd_vision.runtime.preprocessing import LetterboxGeometry
from kd_vision.utils.array_types import Array, Boxes, Image


class Adapter(ABC):
    """An adapter has no mutable state, so threads may share it."""

    output_names: Sequence[str]

    @abstractmethod
    def check_size(self, size: int) -> int:
        """Return `size` if the network accepts it as its input's long side, and raise otherwise."""

    @abstractmethod
    def compute_geometry(self, width: int, height: int, size: int) -> LetterboxGeometry:
        """Return the input size and the resized size of a frame."""

    @abstractmethod
    def create_tensor(self, image: Image, geometry: LetterboxGeometry) -> Array:
        """Convert a frame to the network's input."""

    @abstractmethod
    def get_input_size(self, tensor: Array) -> tuple[int, int]:
        """Return the width and height of a result of `create_tensor`."""

    @abstractmethod
    def create_feeds(self, tensor: Array) -> dict[str, Array]:
        """Return the graph's inputs by name."""

    @abstractmethod
    def postprocess(
        self, outputs: list[Array], geometry: LetterboxGeometry, threshold: float
    ) -> tuple[Boxes, Array, Array]:
        """Return boxes in the resized image's pixels, scores and class ids, by descending score."""
