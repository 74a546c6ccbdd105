"""A causal model of transformers as one step of generation, over a KV cache that has every position."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from tensoracle_cli.ir import steps

GROUPED = "tensoracle_grouped"  # The name under which transformers knows `grouped_attention`.
SLIDING = "sliding_attention"
FULL = "full_attention"
_HIDDEN = -3e4  # Its softmax weight is exactly 0, and fp16 can hold it.


def grouped_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **options: Any
) -> tuple[Any, None]:
    """The heads of a group become more queries, so that the cache is read once and never repeated."""
    batch, heads, length, width = query.shape
    groups = key.shape[1]
    queries = (query * (width**-0.5 if scaling is None else scaling)).reshape(batch, groups, -1, width)
    scores = queries @ key.transpose(2, 3)
    if cap := options.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    visible = torch.cat([attention_mask] * (heads // groups), 2)
    mixed = torch.where(visible, scores, _HIDDEN).softmax(-1) @ value
    return mixed.reshape(batch, heads, length, -1).transpose(1, 2), None


transformers.AttentionInterface.register(GROUPED, grouped_attention)


class SlotCache(transformers.Cache):  # type: ignore[misc]
    """Writes each row's new keys and values at its own slots. A cache that it was not given starts as zeros."""

    def __init__(self, past: Mapping[str, Any], slots: Any, capacity: int) -> None:
        super().__init__(layers=[])
        self.present: dict[str, Any] = {}
        self._past = past
        self._slots = slots
        self._capacity = capacity

    def update(self, key: Any, value: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self._written(key, f"{layer_idx}_key"), self._written(value, f"{layer_idx}_value")

    def _written(self, new: Any, name: str) -> Any:
        past = self._past.get(steps.PAST + name)
        if past is None:
            past = new.new_zeros(*new.shape[:2], self._capacity, new.shape[3])
        present = past.scatter(steps.CONTEXT_AXIS, self._slots[:, None, :, None].expand_as(new), new)
        self.present[steps.PRESENT + name] = present
        return present

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0


class StepModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, *, is_grouped: bool, slides: bool) -> None:
        """`slides`: the model heeds the sliding window in its config. `is_grouped`: it can use our attention."""
        super().__init__()
        self.model = model
        self.config = model.config
        self.new_capacity = 1  # For a step that is given no cache.
        self._is_grouped = is_grouped
        self._slides = slides
        self._cache_parameter = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def forward(self, **inputs: Any) -> dict[str, Any]:
        ids = inputs[steps.IDS]
        real = (inputs[steps.MASK] != 0).long()
        slots = inputs[steps.START][:, None] + torch.arange(ids.shape[1])
        past = {name: each for name, each in inputs.items() if name.startswith(steps.PAST)}
        capacity = next((each.shape[steps.CONTEXT_AXIS] for each in past.values()), self.new_capacity)
        cache = SlotCache(past, slots, capacity)
        logits = self.model(
            input_ids=ids,
            attention_mask=self._masks(slots[:, None, :, None] - torch.arange(capacity)),
            position_ids=slots * real,  # Padding may lie past the model's last position.
            use_cache=True,
            **{self._cache_parameter: cache},
        ).logits
        last = (real.sum(1, keepdim=True) - 1).clamp(min=0)
        return {steps.LOGITS: logits, steps.NEXT_TOKEN: logits.argmax(-1).gather(1, last)[:, 0], **cache.present}

    def _masks(self, back: Any) -> Any:
        """`back` is how far each slot lies before each query."""
        full = back >= 0
        if not self._slides:
            return self._as_taken(full)
        sliding = self._as_taken(full & (back < self.config.sliding_window))
        return {FULL: self._as_taken(full), SLIDING: sliding} if getattr(self.config, "layer_types", None) else sliding

    def _as_taken(self, visible: Any) -> Any:
        return visible if self._is_grouped else torch.where(visible, 0.0, torch.finfo(torch.float32).min)
