"""The reference's accuracy on the labels, less the candidate's."""

import math

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError
from tensoracle_cli.metrics.task_metrics.metric import LABELS, Arrays, Sums, TaskMetric, logits_of

_IGNORED = -100  # PyTorch's label for a position that does not count.


def sums(candidate: Arrays, reference: Arrays, sample: Arrays) -> Sums:
    ours, theirs = logits_of("accuracy_drop", candidate, reference)
    if LABELS not in sample:
        raise no_labels()
    labels = sample[LABELS]
    _require_classes(labels, theirs)
    counted = labels != _IGNORED
    ours = ours[counted]
    theirs = theirs[counted]
    labels = labels[counted]
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return Sums(math.nan, 1)
    right_before = np.count_nonzero(theirs.argmax(-1) == labels)
    right_now = np.count_nonzero(ours.argmax(-1) == labels)
    return Sums(int(right_before - right_now), labels.size)


def no_labels() -> InputError:
    return InputError("accuracy_drop needs labels", hint="Name their column, or their array, with --label NAME.")


def _require_classes(labels: Array, logits: Array) -> None:
    if logits.ndim < 2 or logits.shape[-1] < 2 or labels.shape != logits.shape[:-1]:
        raise InputError(
            "accuracy_drop needs a row of two scores or more for each label, "
            f"and the labels have shape {format_shape(labels.shape)} and the output {format_shape(logits.shape)}"
        )
    classes = logits.shape[-1]
    strangers = labels[~np.isin(labels, [_IGNORED, *range(classes)])]
    if strangers.size:
        raise InputError(f"the label {strangers[0]:g} is none of the model's classes, which are 0 to {classes - 1}")


METRIC = TaskMetric(name="accuracy_drop", sums=sums, perfect=0.0, nothing_counted="no row has a label")
