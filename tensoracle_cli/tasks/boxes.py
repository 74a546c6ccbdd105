"""From a detector's outputs to its boxes. A box is x1, y1, x2, y2, and the best comes first."""

from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError
from tensoracle_cli.tasks.frames import Frames
from tensoracle_cli.tasks.letterbox import Letterbox, YoloSettings
from tensoracle_cli.tasks.pictures import Size
from tensoracle_cli.tasks.scores import activated

Detections = dict[str, Array]  # "boxes", "scores" and "labels".
CANDIDATES = "candidates"  # A plan's raw boxes, each with its best class alone: centre, size, score and class.
# These two are Ultralytics' own.
_MOST_BOXES = 300
_SAME_OBJECT = 0.7  # The intersection over union above which the worse of two boxes of one class goes.


def checked_confidence(confidence: Any) -> float:
    if (
        isinstance(confidence, bool)
        or not isinstance(confidence, int | float | np.floating)
        or not 0 <= confidence <= 1
    ):
        raise InputError(f"confidence is a number from 0 to 1, not {confidence!r:.40}")
    return float(confidence)


def class_step(classes: int) -> float:
    """Give what a class's number is multiplied by in `candidates`. Being a power of two, it rounds nothing.

    The result is under 1, as a score is. So where two classes tie and swap, the output's error stays small.
    """
    return 0.5 ** classes.bit_length()


def _corners(centres: Array) -> Array:
    return np.concatenate([centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2], 1)


def _best(boxes: Array, scores: Array, labels: Array, confidence: float, most: int | None = None) -> Detections:
    kept = np.flatnonzero(scores > confidence)
    kept = kept[np.argsort(-scores[kept], kind="stable")][:most]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept].astype(np.int64)}


def _without_overlaps(found: Detections) -> Detections:
    """Suppress all but the best box of each object. The classes are moved apart, so that none suppresses another."""
    import cv2

    corners = found["boxes"].astype(np.float64)
    if len(corners) < 2:
        return found
    apart = corners[:, :2] + found["labels"][:, None] * (np.ptp(corners) + 1)
    rectangles: Any = np.concatenate([apart, corners[:, 2:] - corners[:, :2]], 1)
    scores: Any = found["scores"]
    kept = np.sort(np.array(cv2.dnn.NMSBoxes(rectangles, scores, 0, _SAME_OBJECT), np.int64).ravel())
    return {name: array[kept[:_MOST_BOXES]] for name, array in found.items()}


def _on_the_canvas(name: str, output: Array, settings: YoloSettings, confidence: float) -> Detections:
    """Give one picture's boxes, in the pixels of the network's input."""
    classes = len(settings.names)
    if name == CANDIDATES:
        likely = output[:, output[4] > confidence].T
        labels = likely[:, 5] / class_step(classes)
        return _without_overlaps(_best(_corners(likely[:, :4]), likely[:, 4], labels, confidence))
    if settings.is_detr:
        scores = output[:, 4:]
        scores, labels = scores.T if settings.has_final_boxes else (scores.max(1), scores.argmax(1))
        boxes = _corners(output[:, :4]) * np.array([*settings.size[::-1]] * 2, np.float32)
        return _best(boxes, scores, labels, confidence, _MOST_BOXES)
    if settings.has_final_boxes and output.shape[1:] == (6,):
        return _best(output[:, :4], output[:, 4], output[:, 5], confidence, _MOST_BOXES)
    if output.shape[:-1] != (4 + classes,):
        raise InputError(
            f"the output {name!r} has {format_shape(output.shape)} for a picture, and no boxes of {classes} classes"
        )
    likely = output[:, output[4:].max(0) > confidence].T
    return _without_overlaps(_best(_corners(likely[:, :4]), likely[:, 4:].max(1), likely[:, 4:].argmax(1), confidence))


def yolo_detections(
    name: str, output: Array, processor: Letterbox | Frames, picture: Size, confidence: float
) -> Detections:
    letterbox = processor.real if isinstance(processor, Frames) else processor
    assert isinstance(letterbox, Letterbox)
    found = _on_the_canvas(name, output, letterbox.settings, confidence)
    given = processor.size if isinstance(processor, Frames) else picture
    found["boxes"] = letterbox.fit(given).undone(found["boxes"], given)
    if given != picture:  # It was put on a frame first.
        found["boxes"] = processor.fit(picture).undone(found["boxes"], picture)
    return found


def detr_detections(logits: Array, centres: Array, picture: Size, most: int | None, confidence: float) -> Detections:
    """With `most`, each class has its own sigmoid, and that many are kept. Otherwise the last class is "nothing"."""
    boxes = _corners(centres) * np.array([*picture[::-1]] * 2, np.float32)
    if most:
        queries, labels = np.indices(logits.shape).reshape(2, -1)
        return _best(boxes[queries], activated(logits, "Sigmoid").ravel(), labels, confidence, most)
    weights = np.exp(logits - logits.max(1, keepdims=True))
    chances = weights[:, :-1] / weights.sum(1, keepdims=True)
    return _best(boxes, chances.max(1), chances.argmax(1), confidence)
