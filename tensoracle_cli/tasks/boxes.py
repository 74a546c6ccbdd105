"""From a detector's outputs to its boxes. A box is x1, y1, x2, y2, and the best comes first."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError
from tensoracle_cli.tasks.frames import Frames
from tensoracle_cli.tasks.letterbox import Letterbox, YoloSettings
from tensoracle_cli.tasks.pictures import Size
from tensoracle_cli.tasks.scores import activated, finite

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


class _Found(NamedTuple):
    """A batch's boxes, in the pixels of the network's input. They go by picture, and there the best comes first."""

    owners: Array  # Each one's picture.
    boxes: Array
    scores: Array
    labels: Array


def _likely(name: str, output: Array, settings: YoloSettings, confidence: float) -> _Found:
    """Give the boxes that score over `confidence`, from any of the layouts of Ultralytics, or from ours."""
    classes = len(settings.names)
    has_labels = settings.has_final_boxes or name == CANDIDATES
    by_box = output if settings.has_final_boxes or settings.is_detr else output.swapaxes(1, -1)
    if by_box.shape[2:] != (6 if has_labels else 4 + classes,):
        shape = format_shape(output.shape[1:])
        raise InputError(f"the output {name!r} has {shape} for a picture, and no boxes of {classes} classes")
    scores = finite(by_box[..., 4] if has_labels else by_box[..., 4:].max(2))
    owners, places = np.divmod(np.flatnonzero(scores > confidence), scores.shape[1])
    order = np.lexsort((-scores[owners, places], owners))
    kept = owners[order], places[order]
    rows = finite(by_box[kept])
    boxes = rows[:, :4] if settings.has_final_boxes and not settings.is_detr else _corners(rows[:, :4])
    if settings.is_detr:
        boxes *= np.array([*settings.size[::-1]] * 2, np.float32)
    step = class_step(classes) if name == CANDIDATES else 1
    labels = rows[:, 5] / step if has_labels else rows[:, 4:].argmax(1)
    return _Found(kept[0], boxes, scores[kept], labels.astype(np.int64))


def _without_overlaps(found: _Found, spans: Iterable[slice]) -> Iterator[Array]:
    """Give the indices of each picture's best box of each object. Classes are moved apart, so as not to overlap."""
    import cv2

    corners = found.boxes.astype(np.float64)
    apart = corners[:, :2] + found.labels[:, None] * (corners.max(initial=0) - corners.min(initial=0) + 1)
    rectangles: Any = np.concatenate([apart, corners[:, 2:] - corners[:, :2]], 1)
    scores: Any = found.scores
    for span in spans:
        kept = cv2.dnn.NMSBoxes(rectangles[span], scores[span], 0, _SAME_OBJECT)
        yield span.start + np.array(kept, np.int64).ravel()


def yolo_detections(
    name: str, output: Array, processor: Letterbox | Frames, pictures: Sequence[Size], confidence: float
) -> list[Detections]:
    """Decode a whole batch at once. For one picture, NumPy's calls would take longer than their work."""
    letterbox = processor.real if isinstance(processor, Frames) else processor
    assert isinstance(letterbox, Letterbox)
    settings = letterbox.settings
    if not settings.is_detr and output.shape[2:] != (6,):  # A file whose NMS was cut off keeps its metadata.
        settings = settings._replace(has_final_boxes=False)
    found = _likely(name, output, settings, confidence)
    spans = list(starmap(slice, pairwise(np.searchsorted(found.owners, range(len(pictures) + 1)).tolist())))
    if settings.has_final_boxes or settings.is_detr:
        chosen: Iterable[Array] = (np.arange(span.start, span.stop) for span in spans)
    else:
        chosen = _without_overlaps(found, spans)
    answers = []
    for picture, indices in zip(pictures, chosen, strict=True):
        kept = indices[:_MOST_BOXES]
        given = processor.size if isinstance(processor, Frames) else picture
        boxes = letterbox.fit(given).undone(found.boxes[kept], given)
        if given != picture:  # It was put on a frame first.
            boxes = processor.fit(picture).undone(boxes, picture)
        answers.append({"boxes": boxes, "scores": found.scores[kept], "labels": found.labels[kept]})
    return answers


def _best(boxes: Array, scores: Array, labels: Array, confidence: float, most: int | None = None) -> Detections:
    kept = np.flatnonzero(scores > confidence)
    kept = kept[np.argsort(-scores[kept], kind="stable")][:most]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept].astype(np.int64)}


def detr_detections(logits: Array, centres: Array, picture: Size, most: int | None, confidence: float) -> Detections:
    """With `most`, each class has its own sigmoid, and that many are kept. Otherwise the last class is "nothing"."""
    finite(logits)
    boxes = _corners(finite(centres)) * np.array([*picture[::-1]] * 2, np.float32)
    if most:
        queries, labels = np.indices(logits.shape).reshape(2, -1)
        return _best(boxes[queries], activated(logits, "Sigmoid").ravel(), labels, confidence, most)
    weights = np.exp(logits - logits.max(1, keepdims=True))
    chances = weights[:, :-1] / weights.sum(1, keepdims=True)
    return _best(boxes, chances.max(1), chances.argmax(1), confidence)
