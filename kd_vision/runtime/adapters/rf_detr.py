"""RF-DETR's exports."""

import json
from dataclasses import replace

import numpy as np

from kd_vision.runtime.adapters.input_format import InputFormat
from kd_vision.runtime.adapters.probe import GraphProbe
from kd_vision.runtime.adapters.third_party import (
    Candidates,
    ThirdPartyAdapter,
    convert_centers_to_corners,
)
from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError

OUTPUT_NAMES = ("dets", "labels")
METADATA_KEY = "rfdetr_inference"  # early releases do not write it
IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class RfDetrAdapter(ThirdPartyAdapter):
    """A row per query: `dets` has the normalized center and size, and `labels` the class logits."""

    family = "RF-DETR"
    input_format = InputFormat("stretch", mean=IMAGENET_MEAN, std=IMAGENET_STD)
    score_threshold = 0.5

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        if probe.outputs.keys() != set(OUTPUT_NAMES):
            return False
        boxes, logits = (probe.outputs[name] for name in OUTPUT_NAMES)
        return logits.ndim == 2 and boxes.shape == (len(logits), 4)

    def __init__(self, probe: GraphProbe) -> None:
        super().__init__(probe)
        self.output_names = OUTPUT_NAMES
        self._selection_count, class_count = probe.outputs["labels"].shape
        self.class_count = class_count
        if METADATA_KEY not in probe.metadata:
            return
        try:
            fields = json.loads(probe.metadata[METADATA_KEY])
            names = fields["class_id_to_name"]
            self.stored_names = [str(names.get(str(index), "")) for index in range(class_count)]
            mean, std = (tuple(255.0 * v for v in fields[key]) for key in ("means", "stds"))
            self._selection_count = int(fields["num_select"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"its metadata {METADATA_KEY} is invalid: {error!r}") from error
        self.input_format = replace(self.input_format, mean=mean, std=std)

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        boxes, logits = outputs
        # The best pairs of query and class are selected, so a query may give several detections.
        pairs = np.argsort(-logits, axis=None)[: self._selection_count]
        queries, labels = np.unravel_index(pairs, logits.shape)
        scores = np.exp(-np.logaddexp(0, -logits[queries, labels]))
        corners = convert_centers_to_corners(boxes[queries]) * np.float32(input_size * 2)
        return Candidates(corners, self.expand_labels(labels, scores))
