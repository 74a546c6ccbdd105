"""An example of a metric, for detectors like DETR. It judges the boxes that a user would keep, and not the rest.

tensoracle check hf:facebook/detr-resnet-50 --samples pictures -p fp16 \\
    --metric detections.py:matched_detections --min matched_detections=0.95
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

KEPT_FROM = 0.7  # The score from which a detection is kept.
SLACK = 0.1  # Its partner may score this much lower, so that one which lies on the threshold does not count as lost.
SAME_BOX_FROM = 0.9  # Intersection over union.


class Detections(NamedTuple):
    scores: Array
    classes: Array
    corners: Array  # Left, top, right, bottom.


def matched_detections(
    candidate: Mapping[str, Array], reference: Mapping[str, Array], sample: Mapping[str, Array]
) -> float:
    """The share of either side's kept detections that the other side has too, with the same class and box."""
    matched = 0
    kept = 0
    for picture in range(len(reference["logits"])):
        ours = detections(candidate["logits"][picture], candidate["pred_boxes"][picture])
        theirs = detections(reference["logits"][picture], reference["pred_boxes"][picture])
        if not np.isfinite(ours.scores).all():
            return float("nan")
        matched += count_matched(ours, theirs) + count_matched(theirs, ours)
        kept += int((ours.scores >= KEPT_FROM).sum() + (theirs.scores >= KEPT_FROM).sum())
    return matched / kept if kept else 1.0


def detections(logits: Array, boxes: Array) -> Detections:
    """DETR scores by a softmax whose last class is "nothing", and gives a box as its centre and size."""
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    chances = (weights / weights.sum(-1, keepdims=True))[:, :-1]
    centres = boxes[:, :2]
    halves = boxes[:, 2:] / 2
    return Detections(chances.max(-1), chances.argmax(-1), np.hstack([centres - halves, centres + halves]))


def count_matched(one: Detections, other: Detections) -> int:
    """How many of one side's kept detections have a partner on the other. None is a partner twice."""
    is_free = other.scores >= KEPT_FROM - SLACK
    count = 0
    for index in np.flatnonzero(one.scores >= KEPT_FROM):
        could_match = is_free & (other.classes == one.classes[index])
        overlaps = np.where(could_match, overlap(one.corners[index], other.corners), 0)
        if overlaps.max() >= SAME_BOX_FROM:
            is_free[overlaps.argmax()] = False
            count += 1
    return count


def overlap(box: Array, others: Array) -> Array:
    """The intersection over the union of a box with each of the others."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    intersection = sides.clip(min=0).prod(-1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - intersection
    return intersection / np.maximum(union, 1e-12)
