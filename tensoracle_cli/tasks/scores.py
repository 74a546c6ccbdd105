"""From a classifier's logits to its labels and scores."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import ExecutionError, UnsupportedError, listing

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # By PyTorch's names.
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Softplus": lambda x: np.logaddexp(0, x),
    "LogSigmoid": lambda x: -np.logaddexp(0, -x),
}


def activated(scores: Array, activation: str) -> Array:
    if activation not in _ACTIVATIONS:
        hint = f"These are: {listing(_ACTIVATIONS)}. `run` gives the scores from before it."
        raise UnsupportedError(f"the checkpoint's activation_fn, {activation}, is not supported", hint=hint)
    return _ACTIVATIONS[activation](scores)


def best_classes(logits: Array, config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Give each row's best class by the checkpoint's name for it, with its probability."""
    scores = logits.max(1)
    if config.get("problem_type") == "multi_label_classification" or logits.shape[1] == 1:
        scores = activated(scores, "Sigmoid")
    elif config.get("problem_type") != "regression":
        scores = 1 / np.exp(logits - scores[:, None]).sum(1)
    names = config.get("id2label") or {}
    return [
        {"label": names.get(str(number), f"LABEL_{number}"), "score": score}
        for number, score in zip(logits.argmax(1).tolist(), scores.tolist(), strict=True)
    ]


def finite(values: Array) -> Array:
    """Refuse what would pass for a picture with nothing in it."""
    if not np.isfinite(values).all():
        hint = "`check FOLDER` on the same pictures shows where it overflows."
        raise ExecutionError("the model's outputs for a picture are not finite, so it has no answer", hint=hint)
    return values
