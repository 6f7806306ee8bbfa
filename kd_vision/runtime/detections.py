"""The result type, used from the network's output to the ROS message."""

from dataclasses import dataclass

from kd_vision.utils.array_types import Array, Boxes


@dataclass(frozen=True, eq=False)
class Detections:
    """A row per object, the highest score first."""

    boxes: Boxes  # in the source image's pixels
    scores: Array  # (n,) float32, from 0 to 1
    class_ids: Array  # (n,) int64, into the model's classes
    names: Array  # (n,) str
    track_ids: Array | None = None  # (n,) int64, if tracking is on

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "Detections":
        tracks = None if self.track_ids is None else self.track_ids[rows]
        return Detections(
            self.boxes[rows], self.scores[rows], self.class_ids[rows], self.names[rows], tracks
        )

    def rows(self) -> list[tuple[str, float, list[float]]]:
        """Return name, score and box per object, as built-in types."""
        columns = self.names.tolist(), self.scores.tolist(), self.boxes.tolist()
        return list(zip(*columns, strict=True))

    def format_track_ids(self) -> list[str]:
        """Return empty strings if tracking is off."""
        return [""] * len(self) if self.track_ids is None else list(map(str, self.track_ids))

    def format_captions(self) -> list[str]:
        """Format as `person 0.91`, or `person #7 0.91` for a track."""
        return [
            name + (f" #{track}" if track else "") + (f" {score:.2f}" if score else "")
            for (name, score, _), track in zip(self.rows(), self.format_track_ids(), strict=True)
        ]
