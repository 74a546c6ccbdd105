"""Sequences of tensors, which the parser lacks, as the tensors themselves. torch.onnx writes them for split and unbind.

A sequence can be followed only where its positions are constant. Any other is left for the parser to refuse.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensoracle_cli.sources.onnx.editing import Editor, Patch, every, given

SEQUENCE_OPERATORS = (
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("SequenceLength", "SplitToSequence"),
)

Item = Callable[[Patch], str]  # Adds the nodes that give one tensor of a sequence, and returns its name.


class _Endless(NamedTuple):
    """Equal parts of an axis whose size is not known, so they have no count."""

    item: Callable[[int], Item]


def unroll_sequences(editor: Editor) -> None:
    sequences: dict[str, list[Item] | _Endless] = {}
    for node in every("NodeProto", editor.model):
        if node.op_type in SEQUENCE_OPERATORS and (made := _made(Patch(editor, node), sequences)) is not None:
            sequences[node.output[0]] = made
    if not sequences:
        return
    editor.rewrite(lambda patch: _read(patch, sequences), ["ConcatFromSequence", "SequenceAt", "SequenceLength"])
    _drop_unread(editor, set(sequences))


def _made(patch: Patch, sequences: dict[str, list[Item] | _Endless]) -> list[Item] | _Endless | None:
    node = patch.node
    if node.op_type == "SplitToSequence":
        return _split(patch)
    if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        return [_named(name) for name in node.input]
    source = sequences.get(given(node, 0))
    if node.op_type not in ("SequenceInsert", "SequenceErase") or not isinstance(source, list):
        return None
    is_insert = node.op_type == "SequenceInsert"
    position = _position(patch, 2 if is_insert else 1, default=len(source) if is_insert else -1)
    if position is None or not -len(source) <= position < len(source) + is_insert:
        return None
    items = list(source)
    if is_insert:
        items.insert(position, _named(node.input[1]))
    else:
        del items[position]
    return items


def _named(name: str) -> Item:
    return lambda _: name


def _position(patch: Patch, place: int, default: int | None = None) -> int | None:
    if not given(patch.node, place):
        return default
    value = patch.editor.value(patch.node.input[place])
    return None if value is None else int(value.item())


def _split(patch: Patch) -> list[Item] | _Endless | None:
    x = patch.node.input[0]
    axis = patch.attribute("axis", 0)
    has_sizes = bool(given(patch.node, 1))
    sizes = patch.editor.value(patch.node.input[1]) if has_sizes else np.array(1)
    if sizes is None or (sizes.ndim == 0 and sizes <= 0):
        return None
    drops_axis = not has_sizes and not patch.attribute("keepdims", 1)

    def part(start: int, end: int) -> Item:
        def add(reader: Patch) -> str:
            if drops_axis:
                return reader.add("Gather", x, reader.constant(start), axis=axis)
            return reader.add("Slice", x, *(reader.constant([each]) for each in (start, end, axis)))

        return add

    if sizes.ndim:
        ends = np.cumsum(sizes).tolist()
        return list(map(part, [0, *ends], ends))
    step = int(sizes)
    shape = patch.editor.shape(x)
    if not shape or shape[axis] < 0:
        return _Endless(lambda position: part(position * step, (position + 1) * step))
    return [part(start, start + step) for start in range(0, shape[axis], step)]


def _read(patch: Patch, sequences: dict[str, list[Item] | _Endless]) -> None:
    sequence = sequences.get(patch.node.input[0])
    kind = patch.node.op_type
    position = _position(patch, 1) if kind == "SequenceAt" else None
    if isinstance(sequence, _Endless) and position is not None and position >= 0:
        patch.end("Identity", sequence.item(position)(patch))
    if not isinstance(sequence, list):
        return
    if position is not None and -len(sequence) <= position < len(sequence):
        patch.end("Identity", sequence[position](patch))
    elif kind == "SequenceLength":
        patch.end("Identity", patch.constant(len(sequence)))
    elif kind == "ConcatFromSequence" and sequence:
        axis = patch.attribute("axis")
        parts = [item(patch) for item in sequence]
        if patch.attribute("new_axis"):
            parts = [patch.add("Unsqueeze", part, axes=[axis]) for part in parts]
        patch.end("Concat", *parts, axis=axis)


def _drop_unread(editor: Editor, sequences: set[str]) -> None:
    graphs = list(every("GraphProto", editor.model))
    while True:
        read = {name for node in every("NodeProto", editor.model) for name in node.input}
        read |= {value.name for graph in graphs for value in graph.output}
        unread = sequences - read
        if not unread:
            return
        for graph in graphs:
            for position in reversed(range(len(graph.node))):
                if not unread.isdisjoint(graph.node[position].output):
                    del graph.node[position]
        sequences -= unread
