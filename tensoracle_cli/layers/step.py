"""The parts that make a decoder one step of generation: its inputs, attention through the KV cache, and its outputs."""

import numpy as np

from tensoracle_cli.ir import steps
from tensoracle_cli.layers.functions import HIDDEN, concat, maximum, positions, require_heads, softmax, where
from tensoracle_cli.layers.tensors import Model, Tensor, binary


class Step:
    """Adds the inputs of a step. `ids` are the new tokens and `positions` their places, both (batch, sequence)."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.ids = model.input(steps.IDS, "int32", (steps.BATCH, "sequence"))
        self._mask = (model.input(steps.MASK, "int32", (steps.BATCH, "sequence")) > 0).astype("int32")
        self._slots = model.input(steps.START, "int32", (steps.BATCH,)).reshape(-1, 1) + positions(self.ids, 1)
        self.positions = self._slots * self._mask  # Padding may lie past the model's last position.
        self._visible: dict[tuple[int, int | None], Tensor] = {}

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        name: str,
        *,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Causal attention over the cache called `name` and the new tokens, on (batch, heads, tokens, width).

        Keys and values may have fewer heads. With `window`, a token sees that many, itself among them.
        """
        require_heads(query, key, value)
        _, heads, _, width = query.shape
        groups = key.shape[1]
        keys = self._cached(key, f"{name}_key")
        values = self._cached(value, f"{name}_value")
        # The heads of a group become more queries, so that the cache is read once and never repeated.
        queries = (query * (width**-0.5 if scale is None else scale)).reshape(0, groups, -1, width)
        scores = where(self._seen(keys, heads // groups, window), queries @ keys.transpose(0, 1, 3, 2), HIDDEN)
        return (softmax(scores) @ values).reshape(0, heads, -1, value.shape[3])

    def output(self, logits: Tensor) -> None:
        """Mark the logits, (batch, sequence, vocabulary), and the likeliest token after each row's last."""
        model = self._model
        model.output(steps.LOGITS, logits)
        best = model.network.add_topk(logits.raw, model._trt.TopKOperation.MAX, 1, 1 << 2)
        tokens = Tensor(model, best.get_output(1)).reshape(0, 0)
        model._add("likeliest", best)
        last = maximum(self._mask.sum(1, keepdims=True) - 1, 0)
        chosen = model.network.add_gather_v2(tokens.raw, last.raw, model._trt.GatherMode.ELEMENT)
        chosen.axis = 1
        model.output(steps.NEXT_TOKEN, model._add("next_token", chosen).reshape(-1))

    def _cached(self, new: Tensor, name: str) -> Tensor:
        model = self._model
        _, heads, _, width = new.shape
        past = model.input(steps.PAST + name, "float32", (steps.BATCH, heads, steps.CONTEXT, width))
        slots = self._slots.reshape(0, 1, -1, 1) + np.zeros((heads, 1, width), np.int32)
        layer = model.network.add_scatter(past.raw, slots.raw, new.raw, model._trt.ScatterMode.ELEMENT)
        layer.axis = steps.CONTEXT_AXIS
        present = model._add("cache", layer)
        model.output(steps.PRESENT + name, present)
        return present

    def _seen(self, keys: Tensor, repeats: int, window: int | None) -> Tensor:
        """True where a query sees a slot of the cache. The layers share it."""
        if (repeats, window) not in self._visible:
            slots = concat([self._slots] * repeats, 1) if repeats > 1 else self._slots
            back = slots.reshape(0, 1, -1, 1) - positions(keys, steps.CONTEXT_AXIS)
            self._visible[repeats, window] = (
                back > -1 if window is None else binary("and", "AND", back > -1, back < window)
            )
        return self._visible[repeats, window]
