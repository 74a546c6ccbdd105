"""Choosing the fixed profiles for the batches that `predict` will send. Only fixed sizes never wait for a compiler."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tensoracle_cli.declaration import AxisRange, ProfileSizes
from tensoracle_cli.errors import InputError
from tensoracle_cli.evaluation.job_timing import Goal
from tensoracle_cli.evaluation.judge import Judge
from tensoracle_cli.hub.settings import USUAL_BATCH_SIZE
from tensoracle_cli.model import shapes
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.memory_estimate import weight_bytes
from tensoracle_cli.model.ranges import axis_ranges
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.runtime.batching import can_be_sorted
from tensoracle_cli.search.variations import padded_sizes
from tensoracle_cli.tasks.texts import Texts

_MOST_LENGTHS = {Goal.THROUGHPUT: 6, Goal.LATENCY: 3}
_SHORT = 16  # Tokens. Real traffic has short texts, even where the samples have none.
_BATCH_WORK = 7e11  # Weights times tokens. A batch of this much keeps a large GPU busy, for a few milliseconds.
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 16384  # In a batch.
_MOST_OUTPUT_VALUES = 1 << 25  # Of a batch, as a language model's logits are large.
_MOST_ROWS = 1024
_FEW_ROWS = 32
_MOST_PICTURES = 32
_MOST_PIXELS = 8 * 3 * 640 * 640  # In a batch, counting each channel.
_ALONE_PERCENTILE = 98  # The profile for a single text takes this many of them in a hundred.
_NEARLY_AS_LONG = 1.5


def text_profiles(lengths: Sequence[int], longest: int, tokens: int, goal: Goal) -> list[tuple[int, int]]:
    """Give the rows and the length of each profile, for texts of these lengths and batches of about `tokens`."""
    whole = AxisRange(1, longest, longest)
    sizes = {each.max for each in padded_sizes([*lengths, longest], whole, _MOST_LENGTHS[goal], unit=8)}
    if goal is Goal.LATENCY:
        return [*((1, length) for length in sorted(sizes)), (USUAL_BATCH_SIZE, longest)]
    if min(sizes) > 2 * _SHORT:
        sizes.add(_SHORT)
    while gaps := [size for size in sizes if size < longest and min(it for it in sizes if it > size) > 4 * size]:
        sizes.add(4 * min(gaps))  # So that texts unlike the samples waste no more than that.
    alone = min(longest, 32 * math.ceil(np.percentile(lengths, _ALONE_PERCENTILE) / 32))
    if longest <= _NEARLY_AS_LONG * alone:
        alone = longest  # That costs each text little, where a longer one would wait for a whole batch.
    rows = [min(max(tokens // length // 8 * 8, USUAL_BATCH_SIZE), _MOST_ROWS) for length in sorted(sizes)]
    few = min(max(tokens // 4 // alone, USUAL_BATCH_SIZE), _FEW_ROWS)  # For a small call, and for the last of many.
    return [(1, alone), (few, alone), *zip(rows, sorted(sizes), strict=True)]


def with_job_profiles(
    judge: Judge, open_axes: Collection[str], goal: Goal, batch_size: int | None
) -> tuple[BuildConfig, str | None]:
    """Give the config with fixed profiles on the axes that the user has left open.

    Where padding would change the answers, an axis keeps its range, and the reason is given too.
    """
    config = judge.config
    task = judge.samples.task
    assert task
    graph = judge.graph
    main = next(iter(graph.io.inputs))
    names = [shapes.axis_name(graph, (main, at)) for at in range(len(graph.io.inputs[main].shape))]
    if config.skip_padding or not can_be_sorted(judge.plain.serving, task.processor):
        return config, None
    most = max(batch_size or 0, judge.samples.span(main, graph.io.inputs).max[0])
    if isinstance(task.processor, Texts):
        if not task.processor.mask:
            return config, "the model has no attention mask, so its texts cannot be padded"
        lengths = np.concatenate([np.count_nonzero(batch[task.processor.mask], 1) for batch in judge.batches()])
        longest = task.processor.settings.max_length
        sizes: list[tuple[int, ...]] = [*text_profiles(lengths.tolist(), longest, _batch_tokens(judge), goal)]
    else:
        fitting = _MOST_PIXELS // math.prod(judge.plain.shapes.profile[main].max[1:])
        rows = min(_MOST_PICTURES, 1 << max(fitting, USUAL_BATCH_SIZE).bit_length() - 1)
        sizes = [(1,), (USUAL_BATCH_SIZE if goal is Goal.LATENCY else rows,)]
    sizes = [(rows if rows == 1 else most if batch_size else max(rows, most), *rest) for rows, *rest in sizes]
    reason = None
    wanted = [name for name in names[: len(sizes[0])] if name in open_axes]
    for fixed in (wanted, wanted[:1]) if wanted else ():
        sized = _with_fixed(judge.plain, names, fixed, sizes)
        try:
            judge.model.at(sized)
        except InputError as error:
            reason = reason or error.message.replace("--pad", "padding")
        else:
            return sized, reason
    return config, reason


def _with_fixed(
    plain: Variant, names: Sequence[str], fixed: Collection[str], sizes: Sequence[tuple[int, ...]]
) -> BuildConfig:
    """Give the axes in `fixed` these sizes. Where the length is not among them, the fewest rows serve all lengths."""
    if len(sizes[0]) > 1 and names[1] not in fixed:
        sizes = [sizes[0], sizes[-1]]
    chosen = [
        ProfileSizes(
            sorted((name, AxisRange(it, it, it)) for name, it in zip(names, each, strict=False) if name in fixed)
        )
        for each in sizes
    ]
    config = plain.config
    return replace(
        config,
        shapes={},
        axes={name: each for name, each in {**axis_ranges(plain), **config.axes}.items() if name not in fixed},
        profiles=tuple({str(each): each for each in chosen}.values()),
        pad=tuple(sorted({*config.pad, *fixed})),
    )


def _batch_tokens(judge: Judge) -> int:
    """Choose how many tokens a batch has. A larger model needs fewer to keep the GPU busy."""
    outputs = judge.graph.io.outputs.values()
    values = sum(math.prod(spec.shape[2:]) for spec in outputs if spec.shape[1:2] == (-1,))
    by_work = 1 << round(math.log2(_BATCH_WORK / max(weight_bytes(judge.graph) / 4, 1)))
    return min(max(by_work, _FEWEST_TOKENS), _MOST_TOKENS, _MOST_OUTPUT_VALUES // max(values, 1))
