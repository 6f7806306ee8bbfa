"""Decides whether a prompted class is in the images, and at which score.

An open-vocabulary teacher gives every text some score, and the scale depends on the scene: blood
cells get a tenth of what cars do. Scoring common nouns on the same boxes reveals that scale, and
reveals boxes that show something else.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_vision.utils.array_types import Array

_REFERENCE_TEXT = """
person, face, hand, arm, leg, hair, shirt, jacket, trousers, shoe, hat, glasses, bag, dog,
cat, bird, horse, cow, sheep, bear, fish, insect, monkey, squirrel, fox, rabbit, car, van,
truck, bus, train, bicycle, motorcycle, boat, airplane, tractor, wheel, building, house,
roof, wall, window, door, fence, pole, street lamp, traffic light, road sign, road, sidewalk,
bridge, stairs, railing, shadow, tree, bush, grass, flower, leaf, branch, log, rock,
mountain, sky, cloud, water, snow, ground, floor, ceiling, table, chair, sofa, bed, shelf,
cabinet, bench, lamp, curtain, carpet, pillow, mirror, picture, sink, toilet, oven,
refrigerator, box, bottle, cup, bowl, plate, spoon, knife, bucket, basket, trash can, book,
paper, clock, toy, ball, umbrella, towel, tool, pipe, cable, cage, screen, computer,
keyboard, phone, machine, button, text, logo, fruit, vegetable, bread, cake, meat, pizza,
sandwich
"""
REFERENCE_NOUNS = [noun.strip() for noun in _REFERENCE_TEXT.split(",")]
# A noun does not compete with a text that is this similar to it, as `car` is to `sedan`.
SYNONYM_SIMILARITY = 0.58

TOP_QUANTILE = 0.95  # of a text's highest score per image: its top score
# A class is present if it scores far above the usual chance level in a few images...
STRONG_FACTOR, STRONG_IMAGE_FRACTION = 1.5, 0.005
# ...or clearly above these images' own chance score in many.
WEAK_FACTOR, WEAK_IMAGE_FRACTION, MIN_WEAK_IMAGES, MIN_WEAK_SCORE = 2.5, 0.05, 2, 0.03
POSITIVE_FRACTION = 0.35  # of the top score
MIN_POSITIVE_FACTOR = 1.5  # times the chance score


class ReferenceComparison(NamedTuple):
    """One image's scores for REFERENCE_NOUNS."""

    max_scores: Array  # (nouns,)
    is_outscored: Array  # (classes,) bool: a noun scores higher on the class's best box


class ClassEvidence(NamedTuple):
    max_scores: Array  # (images,) the class's highest score
    is_outscored: Array  # (images,) bool
    # The median top score of the nouns, most of which are absent. Infinite if it is unknown.
    chance_score: float = math.inf


def summarize_evidence(
    max_scores: Array, comparisons: Sequence[ReferenceComparison | None]
) -> list[ClassEvidence]:
    """`max_scores` is (images, classes). An image without box embeddings has no comparison."""
    is_outscored = np.zeros(max_scores.shape, bool)
    for row, comparison in zip(is_outscored, comparisons, strict=True):
        row[:] = comparison.is_outscored if comparison else False
    chance_score = math.inf
    if noun_scores := [comparison.max_scores for comparison in comparisons if comparison]:
        chance_score = float(np.median(np.quantile(noun_scores, TOP_QUANTILE, axis=0)))
    pairs = zip(max_scores.T, is_outscored.T, strict=True)
    return [ClassEvidence(scores, outscored, chance_score) for scores, outscored in pairs]


def is_class_present(evidence: ClassEvidence, usual_threshold: float) -> bool:
    """`usual_threshold` is the score that the teacher gives an absent class in everyday photos."""
    scores = evidence.max_scores * ~evidence.is_outscored
    strong_count = (scores >= STRONG_FACTOR * usual_threshold).sum()
    weak_count = (scores >= max(WEAK_FACTOR * evidence.chance_score, MIN_WEAK_SCORE)).sum()
    return bool(
        strong_count > STRONG_IMAGE_FRACTION * len(scores)
        or weak_count >= max(WEAK_IMAGE_FRACTION * len(scores), MIN_WEAK_IMAGES)
    )


def compute_positive_threshold(evidence: ClassEvidence, usual_threshold: float) -> float:
    top_score = float(np.quantile(evidence.max_scores, TOP_QUANTILE))
    floor = min(MIN_POSITIVE_FACTOR * evidence.chance_score, usual_threshold)
    return max(POSITIVE_FRACTION * top_score, floor, MIN_WEAK_SCORE / 2)
