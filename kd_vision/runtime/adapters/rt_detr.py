"""The exports of RT-DETR and D-FINE, which include the top-k selection."""

import re

from kd_vision.runtime.adapters.input_format import InputFormat
from kd_vision.runtime.adapters.probe import GraphProbe
from kd_vision.runtime.adapters.third_party import Candidates, ThirdPartyAdapter
from kd_vision.utils.array_types import Array

OUTPUT_NAMES = ("labels", "boxes", "scores")


class RtDetrAdapter(ThirdPartyAdapter):
    """A second input scales the boxes. It is given the size of the first."""

    family = "RT-DETR or D-FINE"
    input_format = InputFormat("stretch", antialias=True)
    score_threshold = 0.5

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        if not probe.image_input.takes_target_size or probe.outputs.keys() != set(OUTPUT_NAMES):
            return False
        labels, boxes, scores = (probe.outputs[name].shape for name in OUTPUT_NAMES)
        return len(scores) == 1 and labels == scores and boxes == (*scores, 4)

    def __init__(self, probe: GraphProbe) -> None:
        super().__init__(probe)
        self.output_names = OUTPUT_NAMES
        # No output has a class axis, but the classifier's bias does.
        biases = [i for i in probe.initializers if re.search(r"dec_score_head.*bias$", i.name)]
        biases += [i for i in probe.initializers if re.search(r"enc_score_head.*bias$", i.name)]
        self.class_count = biases[0].element_count if biases else None

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        labels, boxes, scores = outputs
        return Candidates(boxes, self.expand_labels(labels, scores))
